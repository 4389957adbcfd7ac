"""A custom operator, whether it was written in C or in Python."""

import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fakelowp.errors import BackendFailure, Error, Unsupported, unknown
from fakelowp.float_flags import process_flags
from fakelowp.frontends.feeds import is_torch_tensor
from fakelowp.graph import Node, TensorType
from fakelowp.graph.custom import Forward, Types
from fakelowp.graph.nodes import Fragment
from fakelowp.library.baseline import BACKWARD_DOMAIN, Baseline
from fakelowp.library.devices import Cpu, Device, device_named, to_numpy, type_of
from fakelowp.profiles.formats import format_of

DEVICES = ("cpu", "cuda")


@dataclass
class Call:
    """What a kernel sees. For `infer`, the inputs have only `.dtype` and `.shape`."""

    attributes: Mapping[str, Any]
    inputs: Sequence[Any] = ()
    outputs: Sequence[Any] = ()  # forward's results, for backward
    output_gradients: Sequence[Any] = ()
    output_types: Sequence[TensorType] = ()
    state: Any = None
    seed: int = 0
    device: Device = field(default_factory=Cpu)

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)


@dataclass(frozen=True)
class Kernel:
    forward: Callable[[Call], Any]
    backward: Callable[[Call], Any] | None = None
    create: Callable[[Call], Any] | None = None
    destroy: Callable[[Any], None] | None = None


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Whatever a library's Python code raises is its failure, as an error status is in C."""
    try:
        with process_flags:
            yield
    except (BackendFailure, Unsupported) as error:
        error.args = (f"{what} {'declined' if isinstance(error, Unsupported) else 'failed'}: {error}",)
        raise
    except (Exception, SystemExit) as error:
        raise BackendFailure(f"{what} failed: {type(error).__name__}: {error}") from error


@dataclass(frozen=True, eq=False, repr=False)
class LibraryOperator:
    """Call it on arrays, with attributes as keywords; `create` gives an instance that keeps its state."""

    name: str
    inputs: int | None  # None for any number
    outputs: int
    dtypes: tuple[np.dtype, ...]
    attributes: tuple[str, ...]
    twin: Baseline | None
    inference: Callable[[Call], Any] | None
    kernels: Mapping[str, Kernel]  # by device; the first is the default

    def __repr__(self) -> str:
        return f"<custom operator {self.name}>"

    @property
    def baseline(self) -> str:
        return self.twin.op if self.twin else ""

    def __call__(self, /, *arrays: Any, **attributes: Any) -> Any:
        if any(is_torch_tensor(array) and array.is_cuda for array in arrays):
            attributes.setdefault("device", "cuda")
        return self.create(**attributes)(*arrays)

    def create(self, /, *, seed: int = 0, device: str = "", **attributes: Any) -> "Instance":
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise Error(f"the seed of {self.name} must be a whole number from 0, not {seed!r}")
        return Instance(self, self._checked(attributes), [int(seed)], self.device_of({"device": device}))

    def device_of(self, attributes: Mapping[str, Any]) -> str:
        device = str(attributes.get("device", "")) or next(iter(self.kernels))
        if device not in DEVICES:
            raise unknown("device", device, DEVICES)
        if device not in self.kernels:
            raise Unsupported(f"{self.name} has no {device} implementation")
        return device

    def output_types(self, attributes: Mapping[str, Any], types: Types) -> list[TensorType]:
        """Raises Unsupported for inputs that the operator does not take."""
        if self.inputs not in (None, len(types)):
            raise Unsupported(f"{self.name} takes {self.inputs} input(s), not {len(types)}")
        given = [type for type in types if type]
        if self.inputs is not None and len(given) < len(types):
            raise Unsupported(f"{self.name} needs all of its inputs")
        for dtype in (type.dtype for type in given if type.dtype is not None):
            if format_of(dtype) and dtype not in self.dtypes:
                raise Unsupported(f"{self.name} takes {' or '.join(map(str, self.dtypes))}, not {dtype}")
        if not self.inference:
            return given[:1] * self.outputs
        if not all(type.is_static for type in given):
            return [TensorType()] * self.outputs
        with blaming(f"{self.name}'s inference"):
            found = self.inference(Call(self._checked(attributes), types))
            outputs = [TensorType(np.dtype(dtype), tuple(map(int, shape))) for dtype, shape in found]
            if len(outputs) != self.outputs or any(size < 0 for _, shape in found for size in shape):
                raise BackendFailure(f"it must give {self.outputs} dtype(s), each with sizes from 0")
        return outputs

    def _checked(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes without the two that belong to the harness."""
        own = {name: value for name, value in attributes.items() if name not in ("seed", "device")}
        for name in own:
            if name not in self.attributes:
                raise unknown("attribute", name, self.attributes, self.name)
        return own

    def infer(self, node: Node, types: Types) -> Sequence[TensorType]:
        if node.domain == BACKWARD_DOMAIN:
            inputs = types[:-1]
            return [*(type or TensorType() for type in inputs), *self.output_types(node.attributes, inputs)]
        return self.output_types(node.attributes, types)

    def instantiate(self, node: Node) -> Forward:
        seed = node.attributes.get("seed", 0)
        if not isinstance(seed, int | np.integer):
            raise Error(f"the seed of {node} must be a whole number, not {seed!r}")
        # Two nodes of one graph must not draw the same numbers.
        entropy = [int(seed) % 2**64, zlib.crc32(node.name.encode())]
        instance = Instance(self, self._checked(node.attributes), entropy, self.device_of(node.attributes))

        def forward(*arrays: Any) -> list[np.ndarray]:
            return list(map(to_numpy, instance.forward(arrays, remember=False)))

        def both_ways(*arrays: Any) -> list[np.ndarray]:
            outputs = instance.forward(arrays[:-1])
            gradients = instance.gradients(arrays[-1:])
            return [np.zeros(0) if each is None else to_numpy(each) for each in (*gradients, *outputs)]

        return both_ways if node.domain == BACKWARD_DOMAIN else forward

    def baseline_of(self, node: Node, types: Mapping[str, TensorType]) -> Fragment | None:
        return self.twin.fragment(node, types) if self.twin else None


class Instance:
    """An operator with its attributes, its state and its stream of random numbers."""

    def __init__(
        self, operator: LibraryOperator, attributes: dict[str, Any], entropy: list[int], device: str
    ) -> None:
        self.operator, self.attributes = operator, attributes
        self._kernel, self._device = operator.kernels[device], device_named(device)
        self._seeds = np.random.default_rng(entropy)
        self._last: Call | None = None
        self._state = None
        if self._kernel.create:
            with blaming(f"creating {operator.name}"):
                self._state = self._kernel.create(self._call())
            if self._kernel.destroy:
                weakref.finalize(self, self._kernel.destroy, self._state)

    def __call__(self, *arrays: Any) -> Any:
        """One output, a tuple of several, or None. They are torch tensors if a CUDA kernel was given any."""
        return self._returned(self.forward(arrays), arrays)

    def backward(self, *output_gradients: Any) -> Any:
        """The gradients of the last call's inputs. An output gradient that is left out is zero."""
        return self._returned(self.gradients(output_gradients), output_gradients)

    def forward(self, arrays: Sequence[Any], remember: bool = True) -> list[Any]:
        operator = self.operator
        call = self._call()
        call.inputs = [None if array is None else self._device.receive(array) for array in arrays]
        types = [None if tensor is None else type_of(tensor) for tensor in call.inputs]
        call.output_types = operator.output_types(self.attributes, types)
        with blaming(operator.name):
            call.outputs = self._verified(self._kernel.forward(call), call.output_types, "output")
        self._last = call if remember else None
        return [self._device.receive(each) for each in call.outputs] if remember else list(call.outputs)

    def gradients(self, output_gradients: Sequence[Any]) -> list[Any]:
        name, last = self.operator.name, self._last
        if not self._kernel.backward:
            raise Unsupported(f"{name} has no backward")
        if not last:
            raise Error(f"call {name} before its backward")
        given = list(map(self._device.receive, output_gradients))
        if list(map(type_of, given)) != list(last.output_types[: len(given)]):
            raise Error(
                f"the output gradients of {name} must be {_describe(last.output_types)}, "
                f"not {_describe(list(map(type_of, given)))}"
            )
        zeros = [self._device.receive(np.zeros_like(to_numpy(each))) for each in last.outputs[len(given) :]]
        call = Call(self.attributes, last.inputs, last.outputs, [*given, *zeros], last.output_types)
        call.state, call.seed, call.device = self._state, last.seed, self._device
        types = [None if tensor is None else type_of(tensor) for tensor in last.inputs]
        with blaming(f"{name}'s backward"):
            return self._verified(self._kernel.backward(call), types, "gradient")

    def _call(self) -> Call:
        seed = int(self._seeds.integers(2**64, dtype=np.uint64))
        return Call(self.attributes, state=self._state, seed=seed, device=self._device)

    def _verified(self, results: Any, types: Types, kind: str) -> list[Any]:
        results = [] if results is None else results if isinstance(results, list | tuple) else [results]
        if len(results) != len(types):
            raise BackendFailure(f"it gave {len(results)} {kind}(s), not {len(types)}")
        tensors = [each if each is None or is_torch_tensor(each) else np.asarray(each) for each in results]
        for position, (tensor, type) in enumerate(zip(tensors, types, strict=True)):
            is_optional = kind == "gradient" and not (type and format_of(type.dtype))
            found = None if tensor is None else type_of(tensor)
            if found != type and not is_optional:
                raise BackendFailure(f"{kind} {position} is {_describe([found])}, not {_describe([type])}")
        return tensors

    def _returned(self, results: list[Any], given: Sequence[Any]) -> Any:
        if not any(map(is_torch_tensor, given)):
            results = [None if each is None else to_numpy(each) for each in results]
        return tuple(results) if len(results) > 1 else next(iter(results), None)


def _describe(types: Types) -> str:
    return ", ".join(f"{type.dtype}{list(type.shape or ())}" if type else "missing" for type in types)
