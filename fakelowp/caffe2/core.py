"""caffe2.python.core: building operators and nets."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np

from fakelowp.caffe2.running import TrainingSkipped
from fakelowp.caffe2.workspace import GlobalInit
from fakelowp.errors import Error, unknown
from fakelowp.frontends.caffe2.arguments import make_operator
from fakelowp.frontends.caffe2.blobs import DATA_TYPES
from fakelowp.frontends.caffe2.operators import Training, known_types, unknown_operator
from fakelowp.frontends.caffe2.reading import as_net
from fakelowp.frontends.caffe2.schema import MESSAGES, NetDef, OperatorDef, TensorProto

__all__ = [
    "BlobReference",
    "CreateOperator",
    "DataType",
    "DeviceOption",
    "DeviceScope",
    "GlobalInit",
    "IsGPUDeviceType",
    "IsOperator",
    "NameScope",
    "Net",
    "ScopedBlobReference",
    "ScopedName",
]

DataType = type("DataType", (), dict(TensorProto.DataType.items()))

_name_scope = ContextVar("name_scope", default="")
_device_scope: ContextVar[Any] = ContextVar("device_scope", default=None)
_net_names: Counter[str] = Counter()


class _UnknownOperator(Error, AttributeError):
    pass


@contextmanager
def _scoped(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def NameScope(prefix: str, reset: bool = False) -> Any:
    return _scoped(_name_scope, ("" if reset else _name_scope.get()) + (f"{prefix}/" if prefix else ""))


def DeviceScope(scope: Any) -> Any:
    """Operators record the device. All of them run on the CPU."""
    return _scoped(_device_scope, scope)


def DeviceOption(device_type: int, device_id: int = 0, random_seed: int | None = None, **fields: Any) -> Any:
    return MESSAGES["DeviceOption"](
        device_type=device_type, device_id=device_id, random_seed=random_seed, **fields
    )


def ScopedName(name: str) -> str:
    return _name_scope.get() + name


def IsGPUDeviceType(device_type: int) -> bool:
    return device_type in (1, 6)  # CUDA and HIP


def IsOperator(op_type: str) -> bool:
    return op_type == "Onnxifi" or op_type in known_types()


class BlobReference:
    """A blob's name. An operator called on it joins its net, with the blob as first input."""

    def __init__(self, name: object, net: "Net | None" = None) -> None:
        self._name = name.decode() if isinstance(name, bytes) else str(name)
        self._net = net

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f'BlobReference("{self._name}")'

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str | bytes | BlobReference) and self._name == str(BlobReference(other))

    def __add__(self, suffix: str) -> "BlobReference":
        return BlobReference(self._name + suffix, self._net)

    def __radd__(self, prefix: str) -> "BlobReference":
        return BlobReference(prefix + self._name, self._net)

    def Net(self) -> "Net | None":
        return self._net

    def GetNameScope(self) -> str:
        return self._name[: self._name.rfind("/") + 1]

    def GetUnscopedName(self) -> str:
        return self._name.removeprefix(self.GetNameScope())

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_") or self._net is None:
            raise AttributeError(f"{op_type!r} is not an operator on a blob that belongs to a net")
        add = getattr(self._net, op_type)
        return lambda inputs=(), *rest, **arguments: add([self, *_references(inputs)], *rest, **arguments)


def ScopedBlobReference(name: str | bytes, net: "Net | None" = None) -> BlobReference:
    return BlobReference(ScopedName(str(BlobReference(name))), net)


def _references(blobs: Any, net: "Net | None" = None) -> list[BlobReference]:
    """One blob or several. Text gets the name scope, and a reference keeps its name."""
    several = blobs if isinstance(blobs, Iterable) and not isinstance(blobs, str | bytes) else [blobs]
    references = []
    for blob in several:
        if not isinstance(blob, str | bytes | BlobReference):
            raise Error(f"a blob is a name or a BlobReference, not {blob!r:.60}")
        references.append(
            BlobReference(blob, net) if isinstance(blob, BlobReference) else ScopedBlobReference(blob, net)
        )
    return references


def CreateOperator(
    operator_type: str,
    inputs: Any,
    outputs: Any,
    name: str = "",
    control_input: Any = None,
    device_option: Any = None,
    arg: Iterable[Any] | None = None,
    engine: str | None = None,
    debug_info: str | None = None,
    **arguments: Any,
) -> OperatorDef:
    seed = arguments.pop("random_seed", None)
    op = make_operator(
        operator_type, map(str, _references(inputs)), map(str, _references(outputs)), **arguments
    )
    op.MergeFrom(
        OperatorDef(
            name=name,
            control_input=list(map(str, _references(control_input or []))),
            device_option=device_option or _device_scope.get(),
            arg=arg,
            engine=engine,
            debug_info=debug_info,
        )
    )
    if seed is not None:
        op.device_option.random_seed = seed
    return op


class Net:
    """A NetDef under construction. Each operator is a method: `net.Relu("X", "Y")`."""

    def __init__(self, name_or_proto: Any) -> None:
        self._net = NetDef()
        if isinstance(name_or_proto, str):
            self._net.name = name_or_proto
        else:
            self._net.CopyFrom(as_net(name_or_proto))
        # Nets share a workspace by name, so each gets its own.
        base = name = self._net.name
        while _net_names[name]:
            name = f"{base}_{_net_names[base]}"
            _net_names[base] += 1
        _net_names[name] += 1
        self._net.name = name
        self._numbers, self._reserved = count(), set[str]()

    def __str__(self) -> str:
        return self.Name()

    def Name(self) -> str:
        return self._net.name

    def Proto(self) -> NetDef:
        return self._net

    def Clone(self, name: str) -> "Net":
        proto = NetDef()
        proto.CopyFrom(self._net)
        proto.name = name
        return Net(proto)

    def AppendNet(self, net: "Net") -> "Net":
        other = as_net(net)
        self._net.external_input.extend(
            [name for name in other.external_input if not self.BlobIsDefined(name)]
        )
        self._net.external_output.extend(
            [name for name in other.external_output if name not in self.external_outputs]
        )
        self._net.op.extend(other.op)
        return self

    @property
    def external_inputs(self) -> list[BlobReference]:
        return [BlobReference(name, self) for name in self._net.external_input]

    @property
    def external_outputs(self) -> list[BlobReference]:
        return [BlobReference(name, self) for name in self._net.external_output]

    def AddExternalInput(self, *inputs: Any) -> Any:
        self._net.external_input.extend([str(blob) for blob in inputs if blob not in self.external_inputs])
        return _one_or_tuple([BlobReference(blob, self) for blob in inputs])

    def AddExternalOutput(self, *outputs: Any) -> Any:
        references = list(map(self.GetBlobRef, outputs))
        self._net.external_output.extend(map(str, references))
        return _one_or_tuple(references)

    AddExternalInputs, AddExternalOutputs = AddExternalInput, AddExternalOutput

    def BlobIsDefined(self, blob: object) -> bool:
        name = str(blob)
        return name in self._net.external_input or any(name in op.output for op in reversed(self._net.op))

    def UsesBlob(self, blob: object) -> bool:
        return blob in self.external_inputs or any(str(blob) in op.input for op in self._net.op)

    def GetBlobRef(self, blob: object) -> BlobReference:
        if not self.BlobIsDefined(blob):
            defined = [*self._net.external_input, *(name for op in self._net.op for name in op.output)]
            raise unknown("blob", str(blob), defined, f"the net {self.Name()!r}")
        return BlobReference(blob, self)

    def NextName(self, prefix: str | None = None, output_id: int | None = None) -> str:
        if not prefix:
            return f"{self.Name()}_blob_{next(self._numbers)}"
        base, end = f"{self.Name()}/{prefix}", "" if output_id is None else f":{output_id}"
        names = chain([base + end], (f"{base}_{number}{end}" for number in count(2)))
        return next(name for name in names if not self.BlobIsDefined(ScopedName(name)))

    def NextBlob(self, prefix: str = "unnamed") -> BlobReference:
        names = chain([prefix], (f"{prefix}_auto_{number}" for number in count()))
        self._reserved.add(
            name := next(
                each for each in names if each not in self._reserved and not self.BlobIsDefined(each)
            )
        )
        return BlobReference(name, self)

    def NextScopedBlob(self, prefix: str = "unnamed") -> BlobReference:
        return self.NextBlob(ScopedName(prefix))

    def AddGradientOperators(self, *arguments: Any, **options: Any) -> None:
        raise TrainingSkipped("fakelowp's Caffe2 API is for inference, so it adds no gradient operators")

    def Const(self, array: Any, blob_out: Any = None, dtype: Any = None) -> BlobReference:
        values = np.array(array, dtype)
        if values.dtype == np.float64 and dtype is None:
            values = values.astype(np.float32)
        if values.dtype not in DATA_TYPES:
            raise Error(f"a constant cannot have the type {values.dtype}")
        return self.GivenTensorFill(
            [], blob_out or 1, shape=values.shape, values=values, dtype=DATA_TYPES[values.dtype]
        )

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        if not IsOperator(op_type):
            error = unknown_operator(op_type)
            raise (TrainingSkipped if isinstance(error, Training) else _UnknownOperator)(*error.args)
        return partial(self._add, op_type)

    def _add(self, op_type: str, inputs: Any, outputs: Any = None, **arguments: Any) -> Any:
        """`outputs` may also be how many to make up; by default one."""
        reads = _references(inputs)
        self.AddExternalInput(*dict.fromkeys(blob for blob in reads if not self.BlobIsDefined(blob)))
        if outputs is None or isinstance(outputs, int):
            outputs = [self.NextName(op_type, at) for at in ([None] if outputs is None else range(outputs))]
        writes = _references(outputs, self)
        self._net.op.append(CreateOperator(op_type, reads, writes, **arguments))
        return _one_or_tuple(writes)


def _one_or_tuple(blobs: list[BlobReference]) -> Any:
    return blobs[0] if len(blobs) == 1 else tuple(blobs) or None
