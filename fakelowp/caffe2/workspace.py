"""caffe2.python.workspace: feeding blobs, running nets and fetching results.

Plain operators run on the reference in their declared types, fake ones on the reference as pinned, and
Onnxifi operators on the backend that FAKELOWP_BACKEND names.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from fakelowp.caffe2.running import EnforceError, Workspace, enforcing
from fakelowp.errors import Error, Unsupported, unknown
from fakelowp.float_flags import default_flags
from fakelowp.frontends.caffe2 import flags
from fakelowp.frontends.caffe2.blobs import DATA_TYPES, Blob, Int8Tensor, dtype_of, to_native_blob
from fakelowp.frontends.caffe2.evaluating import look_up
from fakelowp.frontends.caffe2.nets import draft_for
from fakelowp.frontends.caffe2.operators import known_types, translate
from fakelowp.frontends.caffe2.reading import as_net, as_operator
from fakelowp.frontends.caffe2.steps import single_assignment
from fakelowp.graph import TensorType

has_gpu_support = has_cuda_support = has_hip_support = has_fbgemm = False
GpuDeviceType = 1
NumGpuDevices = NumCudaDevices = GetCuDNNVersion = GetHIPVersion = lambda: 0

_workspaces = {"default": Workspace()}
_current = "default"


def current() -> Workspace:
    return _workspaces[_current]


def _name(blob_or_net: object) -> str:
    if isinstance(blob_or_net, bytes):
        return blob_or_net.decode()
    return str(blob_or_net.name if hasattr(blob_or_net, "DESCRIPTOR") else blob_or_net)  # type: ignore[attr-defined]


@enforcing()
def GlobalInit(args: Iterable[str]) -> bool:
    """Sets process-wide flags. It may be called again, and changes only the flags that it names."""
    flags.set_flags(args)
    return True


def RegisteredOperators() -> list[str]:
    return sorted(["Onnxifi", *known_types()])


def Workspaces() -> list[str]:
    return list(_workspaces)


def CurrentWorkspace() -> str:
    return _current


@enforcing()
def SwitchWorkspace(name: str, create_if_missing: bool | None = None) -> None:
    global _current
    if name not in _workspaces:
        if not create_if_missing:
            raise unknown("workspace", name, _workspaces)
        _workspaces[name] = Workspace()
    _current = name


@contextmanager
def WorkspaceGuard(workspace_name: str) -> Iterator[None]:
    before = _current
    SwitchWorkspace(workspace_name, True)
    try:
        yield
    finally:
        SwitchWorkspace(before)


def ResetWorkspace(root_folder: str | None = None) -> bool:
    _workspaces[_current] = Workspace()
    return True


def Blobs() -> list[str]:
    return sorted(current().blobs)


def Nets() -> list[str]:
    return sorted(current().nets)


def HasBlob(name: object) -> bool:
    return _name(name) in current().blobs


def CreateBlob(name: object) -> bool:
    current().blobs.setdefault(_name(name))
    return True


def RemoveBlob(name: object) -> None:
    current().blobs.pop(_name(name), None)


@enforcing()
def FeedBlob(name: object, arr: Any, device_option: Any = None) -> bool:
    """Stores a copy of an array, or of what FetchInt8Blob returned."""
    current().store(_name(name), _copy(to_native_blob(arr, _name(name))))
    return True


def _copy(blob: Blob) -> Any:
    return blob._replace(data=blob.data.copy()) if isinstance(blob, Int8Tensor) else blob.copy()


@enforcing()
def FetchBlob(name: object) -> np.ndarray:
    blob = look_up(current().blobs, _name(name))
    if isinstance(blob, Int8Tensor):
        raise Error(f"{_name(name)!r} is an Int8 blob; fetch it with FetchInt8Blob")
    return _copy(blob)


def FetchBlobs(names: Iterable[object]) -> list[np.ndarray]:
    return list(map(FetchBlob, names))


@enforcing()
def FetchInt8Blob(name: object) -> Int8Tensor:
    blob = look_up(current().blobs, _name(name))
    if not isinstance(blob, Int8Tensor):
        raise Error(f"{_name(name)!r} is not an Int8 blob; fetch it with FetchBlob")
    return _copy(blob)


@default_flags
def FetchInt8BlobRealVal(name: object) -> np.ndarray:
    data, scale, zero_point = FetchInt8Blob(name)
    return (data.astype(np.int32) - zero_point).astype(np.float32) * np.float32(scale)


@enforcing()
def RunOperatorMultiple(operator: Any, num_runs: int) -> bool:
    current().run([current().prepare(as_operator(operator))] * num_runs)
    return True


def RunOperatorOnce(operator: Any) -> bool:
    return RunOperatorMultiple(operator, 1)


def RunOperatorsOnce(operators: Iterable[Any]) -> bool:
    return all(map(RunOperatorOnce, operators))


@enforcing()
def CreateNet(net: Any, overwrite: bool = False, input_blobs: Iterable[object] | None = None) -> bool:
    proto = as_net(net)
    if not proto.name:
        raise Error("a net needs a name to be created; RunNetOnce takes one without")
    if proto.name in current().nets and not overwrite:
        raise Error(f"the net {proto.name!r} already exists; pass overwrite=True to replace it")
    for name in input_blobs or ():
        CreateBlob(name)
    current().nets[proto.name] = current().prepare_net(proto)
    return True


def RunNet(name: object, num_iter: int = 1, allow_fail: bool = False) -> bool:
    """Runs a created net, given as itself or by name."""
    nets = current().nets
    if _name(name) not in nets:
        raise EnforceError(f"{unknown('net', _name(name), nets)} (CreateNet comes first)")
    try:
        with enforcing():
            for _ in range(num_iter):
                current().run(nets[_name(name)])
    except EnforceError:
        if allow_fail:
            return False
        raise
    return True


@enforcing()
def RunNetOnce(net: Any) -> bool:
    current().run(current().prepare_net(as_net(net)))
    return True


@enforcing()
@default_flags
def InferShapesAndTypes(
    nets: Iterable[Any],
    blob_dimensions: Mapping[Any, Any] | None = None,
    nets_proto: bool = False,
    blob_types: Mapping[Any, int] | None = None,
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """From the given shapes, or else the workspace's blobs. What does not follow from those is left out."""
    steps, latest = single_assignment([op for net in nets for op in as_net(net).op])
    written = {name for step in steps for name in step.outputs}
    blobs = {name: blob for name, blob in current().blobs.items() if blob is not None and name not in written}
    draft = draft_for({}, {} if blob_dimensions else blobs)
    for name, sizes in (blob_dimensions or {}).items():
        draft.add_inputs({str(name): TensorType(dtype_of((blob_types or {}).get(name, 1)), tuple(sizes))})
    given = {name: name for name in draft.names}
    draft.names.update(written)
    for step in steps:
        with suppress(Unsupported):
            translate(draft, step)
    known = {blob: name for blob, name in (given | latest).items() if draft.known_shape(name) is not None}
    shapes = {blob: list(draft.known_shape(name) or ()) for blob, name in known.items()}
    return shapes, {blob: DATA_TYPES.get(np.dtype(draft.type(name).dtype), 0) for blob, name in known.items()}


class NamedWorkspace:
    """`workspace.C.Workspace()`, and a test's `self.ws`: a workspace of its own, as an object."""

    def __init__(self) -> None:
        self._workspace = Workspace()

    def _call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        outer, _workspaces[_current] = current(), self._workspace
        try:
            return function(*arguments, **options)
        finally:
            _workspaces[_current] = outer

    @property
    def blobs(self) -> dict[str, Any]:
        return {name: self.create_blob(name) for name in self._workspace.blobs}

    def create_blob(self, name: object) -> Any:
        self._call(CreateBlob, name)
        return SimpleNamespace(feed=partial(self._call, FeedBlob, name), fetch=partial(self.fetch_blob, name))

    def fetch_blob(self, name: object) -> np.ndarray:
        return self._call(FetchBlob, name)

    def create_net(self, net: Any, overwrite: bool = False) -> Any:
        self._call(CreateNet, net, overwrite)
        return SimpleNamespace(run=partial(self._call, RunNet, net))

    def run(self, given: Any) -> None:
        self._call(
            RunOperatorOnce if hasattr(type(given), "DESCRIPTOR") and hasattr(given, "input") else RunNetOnce,
            given,
        )


C = SimpleNamespace(Workspace=NamedWorkspace)


class Predictor:
    """An init net and a predict net, in a workspace of their own."""

    @enforcing()
    def __init__(self, init_net: Any, predict_net: Any) -> None:
        self._workspace, self._net = Workspace(), as_net(predict_net)
        self._workspace.run(self._workspace.prepare_net(as_net(init_net)))
        for name in self._net.external_input:
            self._workspace.blobs.setdefault(name)
        self._runners = self._workspace.prepare_net(self._net)

    @enforcing()
    def run(self, inputs: Mapping[str, Any] | Sequence[Any]) -> list[Any]:
        """Takes arrays by name, or in the order of the external inputs."""
        stored = self._workspace.blobs
        if not isinstance(inputs, Mapping) and len(inputs) > len(self._net.external_input):
            raise Error(f"{len(inputs)} inputs were given, but the net has {len(self._net.external_input)}")
        named = (
            inputs.items()
            if isinstance(inputs, Mapping)
            else zip(self._net.external_input, inputs, strict=False)
        )
        for name, array in named:
            if name not in stored:
                raise unknown("input", name, self._net.external_input)
            self._workspace.store(name, to_native_blob(array, name))
        self._workspace.run(self._runners)
        return [_copy(look_up(stored, name)) for name in self._net.external_output]


class _Blobs(MutableMapping[Any, np.ndarray]):
    """`workspace.blobs["X"]`, for the current workspace."""

    __getitem__ = staticmethod(FetchBlob)
    __delitem__ = staticmethod(RemoveBlob)
    __contains__ = staticmethod(HasBlob)

    def __setitem__(self, name: object, array: Any) -> None:
        FeedBlob(name, array)

    def __iter__(self) -> Iterator[str]:
        return iter(Blobs())

    def __len__(self) -> int:
        return len(current().blobs)


blobs = _Blobs()
