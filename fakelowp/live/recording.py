"""Runs a torch function once, and keeps the nodes that its calls become as a graph."""

import builtins
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from fakelowp.errors import Unsupported
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.model import claim_name
from fakelowp.live.aten import Overload, overload_of, tensors_in
from fakelowp.live.memory import Memory
from fakelowp.live.mode import EmulatingMode, Layout
from fakelowp.live.moves import MOVES
from fakelowp.live.nodes import NodeCall, numpy_dtype
from fakelowp.live.own_work import draws
from fakelowp.live.places import Places
from fakelowp.profiles import load_profile
from fakelowp.records import Trait, record_of

_UPCASTS = (torch.ops.aten.to.dtype, torch.ops.aten.softmax.int, torch.ops.aten.log_softmax.int)
_EXPORTED = {"batch_norm": "_native_batch_norm_legit_no_training{}__0", "to": "_to_copy{}"}
_BLIND = (
    "The code casts to float32 itself ({}), which does nothing in a float32 model. So this is a blind "
    "conversion, without those casts; to model torch's, give it and its inputs after .half() or .bfloat16()."
)


def _shared(weight: Tensor) -> np.ndarray:
    """The weights stay where torch has them."""
    return (
        weight.detach()
        .contiguous()
        .reshape(-1)
        .view(torch.uint8)
        .numpy()
        .view(numpy_dtype(weight.dtype))
        .reshape(weight.shape)
    )


class Recorder(EmulatingMode):
    """What does not follow from the inputs or from arithmetic becomes a constant."""

    supports_higher_order_operators = False  # torch's exporter keeps both branches of a `cond`

    def __init__(self, inputs: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
        super().__init__(load_profile("fp32,cast=declared"), falls_back=False)
        self._inputs, self._memory, self._places = inputs, Memory(), Places(Recorder.run.__code__)
        self._names: dict[str, str] = {}  # those that tensors will have
        self._counts, self._depth = Counter[str](), 0
        self._last = self._view = ""  # the present call's last result, and the last view that it took
        self._upcast = ""  # where the code first casts float32 to float32
        self._weights = {x.untyped_storage() for x in weights.values()}
        self._unset = WeakSet[torch.UntypedStorage]()  # no call that we saw has given them values
        self._rounded: set[str] = set()  # the tensors that a profile may change
        self._reads_data = False
        for name, x in (*inputs.items(), *weights.items()):
            is_input = inputs.get(name) is x
            own = self._memory.fresh() if is_input else self._memory.constant(_shared(x))
            self._memory.write(x, own, varies=is_input)
            self._names[own] = name
        self._given = dict(zip(self._names, inputs, strict=False))

    def run(self, function: Callable[[], Any]) -> Any:
        # Below autograd a call such as `linear` arrives whole, and can name its node.
        with torch.no_grad(), torch._C._AutoDispatchBelowAutograd(), self.active():
            return function()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._depth:
            (self._memory.module, source), self._last, self._view = self._places.here(), "", ""
            if func in _UPCASTS and args[0].dtype is torch.float32 and torch.float32 in args[1:]:
                self._upcast = self._upcast or source * self._memory.varies(args[0])
        self._depth += 1
        try:
            results = super().__torch_dispatch__(func, types, args, kwargs)
        finally:
            self._depth -= 1
        name = func._opname.removesuffix("_")
        if func.is_view and not self._last and isinstance(results, Tensor) and self._memory.varies(results):
            self._view = name = self._view if overload_of(func).parts else name
            self._last = "" if self._depth or not name else self._memory.read(results)
        if not self._depth and self._last and self._last not in self._names:
            # Named and numbered as torch's exporter does it.
            number, self._counts[name] = self._counts[name] + hasattr(builtins, name), self._counts[name] + 1
            self._names[self._last] = _EXPORTED.get(name, name + "{}").format(f"_{number}" * bool(number))
        return results

    def lend(self, tensor: Tensor) -> None:
        self._read_data(tensor)

    def _read_data(self, x: Tensor) -> None:
        """Python reads these values, so the graph has them built in."""
        if not self._memory.varies(x):
            return
        self._reads_data, source = True, self._places.here().source
        if self._depth > 1 and self.calls:
            raise Unsupported(f"the steps of {self.calls[0].overloadpacket} depend on its data")
        if x.is_floating_point():
            raise Unsupported(f"{source} takes floats out of torch")
        if self._is_rounded(self._memory.read(x)):
            warnings.warn(
                f"{source} reads a result in Python; the graph does what followed in fp32, under any profile",
                stacklevel=1,
            )

    def _is_rounded(self, name: str) -> bool:
        for node in self._memory.nodes:
            if not self._rounded.isdisjoint(node.inputs):
                self._rounded.update(node.outputs)
        return name in self._rounded

    def call(self, func: Any, overload: Overload, args: Any, kwargs: Any) -> Any:
        if draws(func, overload.name):
            raise Unsupported(f"{func.overloadpacket} draws random numbers")
        # A decomposition works out its indices in floats, which a profile must not narrow.
        if self.calls and not any(map(self._is_data, tensors_in((*args, *kwargs.values())))):
            return self.on_torch(func, args, kwargs)
        return super().call(func, overload, args, kwargs)

    def _is_data(self, x: Tensor) -> bool:
        return self._memory.varies(x) or x.untyped_storage() in self._weights

    def on_torch(self, func: Any, args: Any, kwargs: Any) -> Any:
        overload, tensors, memory = overload_of(func), tensors_in((*args, *kwargs.values())), self._memory
        name, targets = overload.name, tensors_in([kwargs.get(each) for each in overload.outs] or args[:1])
        if overload.writes and any(x.untyped_storage() in self._weights for x in targets):
            raise Unsupported("it changes its own parameters or buffers")
        is_new = name.startswith(("new_", "assert_", "empty")) or name.endswith("_like")
        if is_new or not any(map(memory.varies, tensors)):
            result = func(*args, **kwargs)
            for x in targets if overload.writes else ():
                memory.forget(x)
                self._unset.discard(x.untyped_storage())
            if "empty" in name:
                self._unset.add(result.zero_().untyped_storage())
            return result
        if name in ("local_scalar_dense", "equal", "allclose"):
            for x in tensors:
                self._read_data(x)
            return func(*args, **kwargs)
        if name in ("fill", "zero") and overload.writes:
            return self.again(Tensor.copy_, args[0], torch.as_tensor(*args[1:] or [0], dtype=args[0].dtype))
        if name == "clone" or (name == "to_copy" and kwargs.get("dtype") in (None, args[0].dtype)):
            return self._copy(func(*args, **kwargs), args[0])
        if name == "copy" and overload.writes:
            return self._copy(args[0], self.again(Tensor.to, args[1], args[0].dtype))
        if overload.functional:
            return self.write(func, overload, args, kwargs)
        return self.emulate(func, overload, args, kwargs, self.layouts_of(func, overload, args, kwargs))

    def _copy(self, target: Tensor, source: Tensor) -> Tensor:
        if target.numel():
            self._memory.write(target, self._read(source.expand(target.shape)))
            self._unset.discard(target.untyped_storage())
        return target.copy_(source)

    def _read(self, x: Tensor) -> str:
        if x.numel() and x.untyped_storage() in self._unset:
            raise Unsupported("it uses values that no call with a translation has given")
        return self._memory.read(x)

    def translation(self, name: str) -> Any:
        return MOVES.get(name) or super().translation(name)

    def laid_out(self, result: Tensor | None, layout: Layout) -> Tensor | None:
        target = super().laid_out(result, layout)
        if result is None and target is not None:
            self._unset.add(target.untyped_storage())
        return target

    def node(self, call: NodeCall) -> list[Tensor]:
        return super().node(call._replace(weight=None))  # packed, it would be held twice

    def ran(self, call: NodeCall, program: Any, results: list[Tensor]) -> None:
        memory, piece = self._memory, program.graph
        names = {f"x{at}": self._read(x) for at, x in enumerate(call.inputs) if isinstance(x, Tensor)}
        names |= {name: memory.constant(array) for name, array in piece.constants.items()}
        names |= {name: memory.fresh() for name in piece.producers}
        for node in piece.renamed(names).nodes:
            memory.nodes.append(replace(node, module=memory.module))
            self._last = node.outputs[0] if node.op == call.op else self._last
        for name, result in zip(piece.outputs, results, strict=True):
            memory.write(result, names[name])
            if call.dtype.is_floating_point and record_of(call.op).traits & Trait.COMPUTES:
                self._rounded.add(names[name])

    def graph(self, outputs: Mapping[str, Tensor], name: str) -> Graph:
        memory, names, results = self._memory, dict(self._names), list[str]()
        taken, memory.module = set(self._inputs), ""
        for key, x in outputs.items():
            own = self._read(x)
            if self._given.get(own) != key:
                if own in self._given or own in memory.constants or own in results:
                    own = memory.add("Identity", own)  # a tensor has one name
                names[own] = claim_name(f"output.{key}" if key in self._inputs else key, taken)
            results.append(own)
        types = {
            own: TensorType(numpy_dtype((x := self._inputs[key]).dtype), tuple(x.shape))
            for own, key in self._given.items()
        }
        graph = Graph(tuple(memory.nodes), types, tuple(results), memory.constants, name).pruned()
        for own in (*graph.constants, *graph.producers):
            if own not in results:
                names[own] = claim_name(names.get(own, f"val_{own[1:]}"), taken)

        def named(node: Node) -> Node:
            kept = max(at for at, each in enumerate(node.outputs) if not at or graph.uses[each]) + 1
            own = self._names.get(node.outputs[0], f"{node.op}_{node.outputs[0][1:]}")
            return replace(
                node, name=f"node_{own}", outputs=node.outputs if node.op == "TopK" else node.outputs[:kept]
            )

        return replace(
            graph,
            nodes=tuple(map(named, graph.nodes)),
            inputs=types,
            fits_other_values=not self._reads_data,
            blind_note=_BLIND.format(self._upcast) if self._upcast else "",
        ).renamed(names)
