"""The dispatch mode, which decides who computes each ATen call: our nodes, a decomposition, or torch."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._C import _pop_torch_dispatch_stack as _pop_mode
from torch._C import _push_on_torch_dispatch_stack as _push_mode
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fakelowp.errors import Unsupported
from fakelowp.live import backward, optimisers, scaled_mm  # noqa: F401 (importing these adds their translations)
from fakelowp.live.aten import Overload, is_odd, is_real, overload_of, signature, tensors_in
from fakelowp.live.nodes import NodeCall, Programs, numpy_dtype
from fakelowp.live.own_work import is_own_work
from fakelowp.live.quantising import Quantiser
from fakelowp.live.translations import PRODUCTS, TRANSLATIONS, Translating, lstm
from fakelowp.profiles import Profile
from fakelowp.profiles.formats import format_of

_MOST_LAYOUTS = 4096
_LENDS = frozenset({Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.tolist})
_PLAIN = (Tensor, torch.nn.Parameter)
_TRACING = frozenset({FakeTensor, FunctionalTensor})
_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl")
Layout = tuple[torch.dtype, Sequence[int], Sequence[int]] | None  # of a result: its dtype, shape and strides


class _Active(threading.local):
    def __init__(self) -> None:
        self.modes: list[EmulatingMode] = []  # only the last is at work
        self.calls: list[Any] = []  # the functions that are being translated or decomposed


_thread = _Active()


class _Uncompiled:
    """Compiled code that met a dispatch mode would never be compiled again. The switch is the process's."""

    def __init__(self) -> None:
        self._lock, self._blocks, self._restore = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._blocks:
                self._restore.enter_context(torch.compiler.set_stance("force_eager"))
            self._blocks += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._restore.close()


_uncompiled = _Uncompiled()


class _Unfused(TorchFunctionMode):
    """While any such mode is on, torch's transformer layers do without their fused CPU kernels."""

    def __init__(self, mode: "EmulatingMode") -> None:
        self._mode = mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.lstm:
            func = lstm
        elif func in _LENDS and args[0].layout is torch.strided:
            self._mode.lend(args[0])
        return func(*args, **kwargs) if kwargs else func(*args)


class EmulatingMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, profile: Profile, falls_back: bool) -> None:
        self.profile, self._falls_back, self.programs = profile, falls_back, Programs()
        self.emulated, self.not_emulated = Counter[str](), Counter[str]()
        self.narrow = 0  # nodes that rounded to a narrow format
        self._layouts: dict[Any, list[Layout]] = {}
        self._variants: dict[Any, Profile] = {}
        products = replace(profile, tensor_cores=()).arithmetic("MatMul")
        self.quantiser = Quantiser(products, self.programs.weights) if products.unquantised else None
        self._stepping = profile

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it is off already, and each call would pay

    @contextmanager
    def active(self) -> Iterator[None]:
        """torch's own `with` also sets flags for the whole process, which two threads would leave wrong."""
        _thread.modes.append(self)
        _push_mode(self)
        try:
            with _Unfused(self), _uncompiled:
                yield
        finally:
            _pop_mode(None)
            _thread.modes.pop()
            self.programs.weights.clear()  # since later writes go unseen

    def lend(self, tensor: Tensor) -> None:
        """Its memory may now be read or written without a call to ATen."""
        self.programs.weights.get(tensor.untyped_storage(), {}).clear()

    def again(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls a function with this mode on. torch turns it off while it is at work."""
        _push_mode(self)
        try:
            return function(*args, **kwargs)
        finally:
            _pop_mode(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _thread.modes and _thread.modes[-1] is not self:
            return func(*args, **kwargs)
        if types and not all(each in _PLAIN for each in types):
            # A subclass of Tensor first turns it into plain calls, unless it only traces.
            return func(*args, **kwargs) if _TRACING.intersection(types) else NotImplemented
        if isinstance(func, HigherOrderOperator):
            return self._call_of_functions(func, args, kwargs)
        overload = overload_of(func)
        for each in args[:3]:
            if type(each) is torch.nn.Parameter and each.layout is torch.strided:
                self.programs.weights.setdefault(each.untyped_storage(), {})
        if overload.parts:
            return self.again(func._op_dk, overload.parts, *args, **kwargs)
        return func(*args, **kwargs) if overload.is_view else self.call(func, overload, args, kwargs)

    def _call_of_functions(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.name() in _CONTROL_FLOW:  # it computes nothing itself, and wants no mode on
            return func(*(partial(self.again, x) if callable(x) else x for x in args), **kwargs)
        if steps := func.py_kernels.get(DispatchKey.CompositeExplicitAutograd):
            return self.again(steps, *args, **kwargs)
        return self._refuse(func, args, kwargs, "it has no steps in torch")

    def call(self, func: Any, overload: Overload, args: Any, kwargs: Any) -> Any:
        tensors = tensors_in((*args, *kwargs.values()))
        if is_own_work(func, overload.name, args, kwargs) or not tensors or tensors[0].is_meta:
            return self.on_torch(func, args, kwargs)
        has_floats = any(is_real(each.dtype) for each in tensors)
        if not has_floats and overload.writes:
            return self.on_torch(func, args, kwargs)
        if odd := [*filter(is_odd, tensors)]:
            if has_floats or odd[0].is_quantized:
                return self._refuse(func, args, kwargs, "only dense real tensors on the CPU are emulated")
            return self.on_torch(func, args, kwargs)
        if overload.functional:
            return self.write(func, overload, args, kwargs)
        if overload.name.startswith("scaled_mm"):  # a CPU refuses much that a GPU takes
            return self.emulate(func, overload, args, kwargs, [])
        layouts = [] if overload.writes else self.layouts_of(func, overload, args, kwargs)
        if overload.writes or any(each and is_real(each[0]) for each in layouts):
            return self.emulate(func, overload, args, kwargs, layouts)
        return self.on_torch(func, args, kwargs)

    def on_torch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self.programs.weights and isinstance(func, OpOverload) and overload_of(func).writes:
            for each in tensors_in(
                args
                if func.namespace != "aten" or func._opname.startswith("_fused")
                else (args[:1], *kwargs.values())
            ):
                if each.layout is torch.strided:
                    self.programs.weights.get(each.untyped_storage(), {}).clear()
        return func(*args, **kwargs)

    def on_torch_alone(self, func: Any, args: Any, kwargs: Any) -> Any:
        """For a translation, which has this mode on."""
        mode = _pop_mode(None)
        try:
            return func(*args) if kwargs is None else self.on_torch(func, args, kwargs)
        finally:
            _push_mode(mode)

    def _refuse(self, func: Any, args: Any, kwargs: Any, reason: str) -> Any:
        name = str(getattr(func, "overloadpacket", func))
        if self._falls_back:
            self.not_emulated[name] += 1
            return self.on_torch(func, args, kwargs)
        outer = str(_thread.calls[0].overloadpacket) if _thread.calls else name
        within = f", which {outer} needs" * (outer != name)
        raise Unsupported(
            f'cannot emulate {name}{within}: {reason}; fallback="torch" would leave it to torch'
        )

    def layouts_of(self, func: Any, overload: Overload, args: Any, kwargs: Any) -> list[Layout]:
        """torch runs each new kind of call once, so types, strides and errors are its own."""
        key = (
            func,
            signature(args),
            signature([*kwargs.items()]) if kwargs else (),
            torch.get_default_dtype(),
        )
        if key not in self._layouts:
            results = None
            if overload.name in PRODUCTS or overload.name == "native_dropout":  # slow, or draws numbers
                with suppress(RuntimeError):  # the real kernel words it better
                    results = func(
                        *tree_map_only(Tensor, partial(torch.empty_like, device="meta"), args), **kwargs
                    )
            elif "batch_norm" in overload.name:  # writes to its statistics, though its schema does not say so
                args = tree_map_only(Tensor, lambda x: x.clone() if x.ndim == 1 else x, args)
            results = func(*args, **kwargs) if results is None else results
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            self._layouts[key] = [
                signature(each) if isinstance(each, Tensor) else None for each in tree_leaves(results)
            ]
        return self._layouts[key]

    def write(self, func: Any, overload: Overload, args: Any, kwargs: Any) -> Any:
        """An in-place or an `out=` call is the plain one and a copy."""
        rest = {name: value for name, value in kwargs.items() if name not in overload.outs}
        targets = [kwargs[name] for name in overload.outs] or [args[0]]
        if "dtype" in (each.name for each in func._schema.arguments[len(args) :]) and overload.outs:
            rest["dtype"] = rest.get("dtype") or targets[0].dtype
        if func is torch.ops.aten.polygamma_.default:  # its plain form takes the tensor last
            return self.again(Tensor.copy_, args[0], self.again(Tensor.polygamma, *args))
        results = tensors_in(self.again(overload.functional, *args, **rest))
        for target, result in zip(tensors_in(targets), results, strict=False):
            fits = overload.outs or target.shape == result.shape
            if not (fits and (torch.can_cast(result.dtype, target.dtype))):
                return self.on_torch(func, args, kwargs)  # which raises torch's own error
            self.again(
                Tensor.copy_, target if target.shape == result.shape else target.resize_(result.shape), result
            )
        return (targets[0] if len(targets) == 1 else tuple(targets)) if func._schema.returns else None

    def emulate(self, func: Any, overload: Overload, args: Any, kwargs: Any, layouts: list[Layout]) -> Any:
        dtype = next((each[0] for each in layouts if each), torch.float32)
        translate, calls, stepping = self.translation(overload.name), _thread.calls, self._stepping
        if not (translate or func in decomposition_table) or calls.count(func) > 1:
            return self._refuse(
                func, args, kwargs, "it has no translation, and no decomposition into those that do"
            )
        calls.append(func)
        try:
            results = (
                self.again(translate, Translating(self, func, dtype), *args, **kwargs)
                if translate
                else NotImplemented
            )
            if results is NotImplemented and func in decomposition_table:
                self._stepping = self._for_steps(dtype)
                results = self.again(decomposition_table[func], *args, **kwargs)
                self._stepping = stepping
            if results is not NotImplemented and layouts:
                several = isinstance(results, tuple | list)
                laid = [*map(self.laid_out, results if several else [results], layouts)]
                results = tuple(laid) if several else laid[0]
            reason = "these arguments have no translation"
        except Unsupported:
            raise
        except Exception as error:  # torch ran such a call, so this is a gap of ours, or bad data
            if not overload.writes and "batch_norm" not in overload.name:
                func(*args, **kwargs)
            results, reason = NotImplemented, str(error).partition("\n")[0]
        finally:
            self._stepping = stepping
            calls.pop()
        if results is NotImplemented:
            return self._refuse(func, args, kwargs, reason)
        if not calls:
            self.emulated[str(func.overloadpacket)] += 1
        return results

    @property
    def calls(self) -> list[Any]:
        """The functions that are being translated or decomposed, outermost first."""
        return _thread.calls

    def translation(self, name: str) -> Any:
        return TRANSLATIONS.get(name)

    def _for_steps(self, dtype: torch.dtype) -> Profile:
        """torch's decompositions work in float32, but a profile's `steps` may say otherwise."""
        arithmetic = self.profile.arithmetic()
        if (
            dtype.itemsize >= 4
            or not dtype.is_floating_point
            or (arithmetic.steps, arithmetic.cast) != ("narrow", "declared")
        ):
            return self._stepping
        return self._variant(cast="all", format=format_of(numpy_dtype(dtype)))

    def _variant(self, **knobs: Any) -> Profile:
        if (key := tuple(knobs.items())) not in self._variants:
            self._variants[key] = self.profile.with_knobs(**knobs)
        return self._variants[key]

    def follow(self, **knobs: Any) -> Profile:
        """Sets knobs for the rest of the call that is being translated."""
        self._stepping = self._variant(**knobs)
        return self._stepping

    def factors(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The operands that a product of matrices is to take."""
        return self.on_torch_alone(self.quantiser.operands, (a, b), None) if self.quantiser else (a, b)

    def laid_out(self, result: Tensor | None, layout: Layout) -> Tensor | None:
        if layout is None or (result is not None and signature(result) == layout):
            return result if layout else None
        dtype, shape, strides = layout
        target = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        if result is None or not target.numel():  # a by-product that nothing reads
            return target.zero_()
        return self.again(Tensor.copy_, target, result.reshape(shape))

    def node(self, call: NodeCall) -> list[Tensor]:
        mode = _pop_mode(None)
        try:
            if (
                self.quantiser
                and self._stepping is self.profile
                and call.multiplies
                and self.quantiser.exempts()
            ):
                self.follow(activations="format", weights="format")
            results, program = self.programs(call, self._stepping)
            self.narrow += program.is_narrow
            self.ran(call, program, results)
        finally:
            _push_mode(mode)
        return results

    def ran(self, call: NodeCall, program: Any, results: list[Tensor]) -> None:
        """For subclasses, after each node."""
