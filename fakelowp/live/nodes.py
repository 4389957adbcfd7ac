"""Runs one of our operators on torch's tensors, through a plan that is made once for each kind of call."""

import ctypes
import itertools
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fakelowp.emulator import ReplayingProgram
from fakelowp.float_flags import default_flags
from fakelowp.graph import Graph, Node, Tensors, TensorType
from fakelowp.operators.movement.rewrites import cast_node
from fakelowp.profiles import Profile
from fakelowp.records import Role, Trait, record_of

_MOST_PROGRAMS = 1024
_REPLAY_BYTES = (
    2**17
)  # a model has hundreds of programs, and each keeps its buffers; its attentions share one
_ADDRESSES = memoryview((ctypes.c_char * 2**62).from_address(1))  # all of memory, as one buffer
_CPU = torch.device("cpu")
_SAMPLED = 61  # elements by which a change to a weight behind torch's back is noticed


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch."))


def array_of(tensor: Tensor) -> np.ndarray:
    """A view, for as long as the tensor lives. `Tensor.numpy` lacks bf16, and forbids any later resize."""
    dtype = numpy_dtype(tensor.dtype)
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, _ADDRESSES, max(tensor.data_ptr() - 1, 0), strides)


class NodeCall(NamedTuple):
    """An input is a tensor, a number, a tuple of integers, an array or None. Data is cast to `dtype`."""

    op: str
    inputs: Sequence[Any]
    attributes: dict[str, Any]
    dtype: torch.dtype
    out: torch.dtype  # of its float results
    results: int
    weight: int | None  # the position of an input that may be packed

    @property
    def multiplies(self) -> bool:
        return Trait.PRODUCT in record_of(self.op).traits

    @np.errstate(over="ignore")
    def graph(self, name: str, weights: Tensors) -> Graph:
        """The input at position i is called xi, and `weights` has those tensors that are constants."""
        operator, dtype = record_of(self.op), numpy_dtype(self.dtype)
        inputs, constants, nodes, names = {}, dict(weights), [], []
        for at, given in enumerate(self.inputs):
            source, is_data = f"x{at}" * (given is not None), operator.role(at) is not Role.INDEX
            if isinstance(given, Tensor):
                if source not in weights:
                    inputs[source] = TensorType(numpy_dtype(given.dtype))
                # Parameters and masks may have types of their own.
                keeps_type = operator.traits & (Trait.CASTS | Trait.NORMALISES | Trait.PRODUCT)
                if is_data and given.dtype != self.dtype and not keeps_type:
                    nodes.append(cast_node(source, source := f"{name}/{source}", dtype))
            elif source:
                constants[source] = np.asarray(given).astype(dtype) if is_data else np.asarray(given)
            names.append(source)
        outputs = tuple(f"y{at}" for at in range(self.results))
        own = outputs if self.out == self.dtype else (f"{name}/wide", *outputs[1:])
        nodes.append(Node(self.op, tuple(names), own, self.attributes, name))
        if own != outputs:
            nodes.append(cast_node(own[0], outputs[0], numpy_dtype(self.out), f"{name}/cast"))
        return Graph(tuple(nodes), inputs, outputs, constants)


class Programs:
    """Keeps the programs, and so the packed weights, until a weight is written to or dies."""

    def __init__(self) -> None:
        self._programs: dict[Hashable, Any] = {}
        # The storages of parameters and of their casts, with the programs that have packed them.
        self.weights = WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, Any]]()
        self._draws = itertools.count()

    def __call__(self, call: NodeCall, profile: Profile) -> tuple[list[Tensor], Any]:
        """The results, and the program that gave them."""
        key: list[Any] = [call.op, call.dtype, call.out, call.results, id(profile), *call.attributes.items()]
        # In a backward pass a weight is one more operand, except where a checkpoint runs its forward again.
        weight = call.weight if torch._C._current_graph_task_id() < 0 or torch.is_grad_enabled() else None
        feeds, programs, weights, stamp = {}, self._programs, {}, None
        for at, x in enumerate(call.inputs):
            if not isinstance(x, Tensor):
                key.append(repr(x))
            elif at == weight and (own := self.weights.get(x.untyped_storage())) is not None:
                programs, array = own, array_of(x)
                weights[f"x{at}"], stamp = array, array.flat[:: array.size // _SAMPLED + 1].tobytes()
                key.append((x.data_ptr(), x.dtype, array.shape, array.strides))
            else:
                key.append(x.dtype)
                feeds[f"x{at}"] = array_of(x)
        program, known = programs.get(tuple(key), (None, None))
        if not program or known != stamp:
            # Stochastic rounding draws by a node's name.
            name = f"{call.op}_{next(self._draws)}" if profile.is_stochastic else call.op
            with default_flags:
                program = ReplayingProgram(
                    call.graph(name, weights), profile, _REPLAY_BYTES << 5 * (call.op == "Attention")
                )
            if len(programs) >= _MOST_PROGRAMS:
                programs.clear()
            if not profile.is_stochastic:
                programs[tuple(key)] = program, stamp
        return [_tensor_of(array, call.out) for array in program(feeds).values()], program


def _tensor_of(array: np.ndarray, real: torch.dtype) -> Tensor:
    dtype = getattr(torch, array.dtype.name) if array.dtype.kind in "biu" else real
    tensor = torch.empty(array.shape, dtype=dtype, device=_CPU)
    array_of(tensor)[...] = array
    return tensor
