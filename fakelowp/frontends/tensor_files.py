"""Files of tensors: .npz, .npy, ONNX's .pb and safetensors. Reading goes by content, not by name."""

import io
import math
import os
import re
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import ml_dtypes
import numpy as np
from numpy.lib import format as npy

from fakelowp.errors import Error
from fakelowp.files import read_bytes, refuse_lfs_pointer, replacing, write_file
from fakelowp.graph import Tensors
from fakelowp.graph.shapes import checked_shape

MAX_FILE_BYTES = 16 * 2**30
# An archive may unpack to this much, or to MAX_EXPANSION times its own size if that is more.
MAX_UNPACKED_BYTES = 2**30
MAX_EXPANSION = 20

SUFFIXES = (".npz", ".npy", ".pb", ".safetensors")
UNNAMED = "arr_{}"  # NumPy's name for the tensor at a position

_DAMAGED = (
    *(OSError, EOFError, ValueError, TypeError, RuntimeError, SyntaxError, OverflowError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)
_SAFETENSORS_DTYPES = {
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


def plain_array(array: np.ndarray, what: str) -> np.ndarray:
    """The same numbers in native byte order and C order."""
    is_narrow = array.dtype.type.__module__ == "ml_dtypes" and "complex" not in array.dtype.name
    if array.dtype.kind not in "biuf" and not is_narrow:
        raise Error(f"{what} holds {array.dtype}, not real numbers")
    return np.asarray(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), order="C")


def read_tensors(path: str | os.PathLike[str]) -> Tensors:
    """A tensor that has no name is `arr_0`. In a folder, it is named after its file."""
    path = Path(path)
    try:
        tensors = _read_folder(path) if path.is_dir() else _read_file(path)
    except _DAMAGED as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    return {name: plain_array(array, f"{name!r} in {path}") for name, array in tensors.items()}


def _read_folder(folder: Path) -> Tensors:
    """As in ONNX's test data, `input_N` is the input at position N, and `output_N` and `actual_N` are not."""
    tensors: Tensors = {}
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() not in SUFFIXES or re.match(r"(output|actual)_\d+\.|\.", path.name):
            continue
        position = re.fullmatch(r"input_(\d+)", path.stem)
        for name, array in read_tensors(path).items():
            if name == UNNAMED.format(0):
                name = UNNAMED.format(position[1]) if position else path.stem
            if name in tensors:
                raise Error(f"two files in {folder} hold {name!r}")
            tensors[name] = array
    if not tensors:
        raise Error(f"{folder} holds no {', '.join(SUFFIXES)} file")
    return tensors


def _read_file(path: Path) -> Tensors:
    size = path.stat().st_size
    if not path.is_file() or not 0 < size <= MAX_FILE_BYTES:
        raise Error(f"{path} is {'larger than the limit of 16 GiB' if size else 'empty'}")
    with path.open("rb") as file:
        start = file.read(9)
        file.seek(0)
        if start.startswith(npy.MAGIC_PREFIX):
            return {UNNAMED.format(0): _read_npy(file, size, str(path))}
        if start[8:] == b"{" and int.from_bytes(start[:8], "little") < 2**32:
            return _read_safetensors(path)
        if start.startswith(b"PK"):
            return _read_npz(file, size, path)
        refuse_lfs_pointer(file.read(64), path)
    if start.startswith(b"\x80"):
        raise _pickled(str(path))
    if path.suffix.lower() == ".pb":
        return _read_pb(path)
    raise Error(f"{path} is damaged, or is none of {', '.join(SUFFIXES)}")


def _pickled(what: str) -> Error:
    return Error(f"{what} is pickled, and loading it could run code; save plain arrays with numpy.savez")


def _read_npy(file: IO[bytes], size: int, what: str) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # NumPy warns of headers that Python 2 wrote
        read_header = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise _pickled(what)
        if math.prod(checked_shape(shape, what)) * dtype.itemsize > size - file.tell():
            raise Error(f"{what} is truncated: it does not hold {list(shape)} values of {dtype}")
        file.seek(0)
        array = npy.read_array(file, allow_pickle=False)
    (name, *others) = dtype.names or [""]
    narrow = getattr(ml_dtypes, name, None) if re.match(r"b?float|u?int", name) and not others else None
    return array[name].astype(dtype[0].newbyteorder("=")).view(narrow) if isinstance(narrow, type) else array


def _read_npz(file: IO[bytes], size: int, path: Path) -> Tensors:
    tensors = {}
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        limit = min(max(MAX_UNPACKED_BYTES, MAX_EXPANSION * size), MAX_FILE_BYTES)
        if (total := sum(member.file_size for member in members)) > limit:
            raise Error(f"{path} unpacks to {total:,} bytes; the limit for a file of its size is {limit:,}")
        if any(member.filename.endswith(".pkl") for member in members):
            raise _pickled(str(path))
        for member in members:
            name = member.filename.removesuffix(".npy")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise Error(f"{name!r} in {path} is compressed in a way that NumPy does not write")
            with archive.open(member) as stream:
                tensors[name] = _read_npy(stream, member.file_size, f"{name!r} in {path}")
    return tensors


def _read_safetensors(path: Path) -> Tensors:
    import safetensors

    try:
        entries = safetensors.deserialize(read_bytes(path, MAX_FILE_BYTES))
    except safetensors.SafetensorError as error:
        raise Error(f"{path} is a damaged safetensors file: {error}") from None
    tensors = {}
    for name, entry in sorted(entries, key=lambda pair: pair[0]):
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise Error(f"{name!r} in {path} has the unsupported type {entry['dtype']}")
        shape = checked_shape(entry["shape"], f"{name!r} in {path}")
        tensors[name] = np.frombuffer(entry["data"], _SAFETENSORS_DTYPES[entry["dtype"]]).reshape(shape)
    return tensors


def _read_pb(path: Path) -> Tensors:
    import onnx
    from google.protobuf.message import DecodeError

    from fakelowp.frontends.onnx_nodes import text
    from fakelowp.frontends.onnx_tensors import TensorReader

    try:
        tensor = onnx.TensorProto.FromString(read_bytes(path, 2**31))
        return {text(tensor.name) or UNNAMED.format(0): TensorReader(path)(tensor)}
    except (DecodeError, Error) as error:
        raise Error(f"{path} is not a sound ONNX tensor: {error}") from None


def _write_npy(file: IO[bytes], array: np.ndarray) -> None:
    """.npy has no code for the types of ml_dtypes, so their bits go in a field named after the type."""
    if array.dtype.type.__module__ == "ml_dtypes":
        array = array.view([(array.dtype.name, f"u{array.itemsize}")])
    npy.write_array(file, array, allow_pickle=False)


def write_tensors(path: str | os.PathLike[str], tensors: Mapping[str, np.ndarray]) -> None:
    """The suffix chooses the format; any other than the four means .npz."""
    path = Path(path)
    suffix = path.suffix.lower()
    arrays = {name: plain_array(np.asarray(array), repr(name)) for name, array in tensors.items()}
    if suffix in (".npy", ".pb"):
        if len(arrays) != 1:
            raise Error(f"{path} can hold one tensor, not {len(arrays)}; use .npz or .safetensors")
        name, array = arrays.popitem()
        write_file(path, _npy_bytes(array) if suffix == ".npy" else _pb_bytes(name, array, path))
    elif suffix == ".safetensors":
        from safetensors import SafetensorError
        from safetensors.numpy import save

        readable = set(map(np.dtype, _SAFETENSORS_DTYPES.values()))
        for name, array in arrays.items():
            if array.dtype not in readable or name == "__metadata__":
                raise Error(f"{path} cannot hold {name!r}, of {array.dtype}, so use .npz")
        try:
            write_file(path, save(arrays))
        except SafetensorError as error:
            raise Error(f"{path} cannot hold these tensors, so use .npz: {error}") from None
    else:
        with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            for name, array in arrays.items():
                if "\0" in name:
                    raise Error(f"{path} cannot hold a tensor named {name!r}")
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    _write_npy(member, array)


def _npy_bytes(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    _write_npy(buffer, array)
    return buffer.getvalue()


def _pb_bytes(name: str, array: np.ndarray, path: Path) -> bytes:
    from google.protobuf.message import EncodeError

    from fakelowp.frontends.onnx_tensors import dtype_of
    from fakelowp.graph.schemas import tensor_proto

    try:
        tensor = tensor_proto(array, name)
        dtype_of(tensor.data_type, repr(name))  # which refuses what could not be read back
        return tensor.SerializeToString()
    except (Error, EncodeError, KeyError, TypeError, ValueError):
        raise Error(f"{path} cannot hold {array.dtype}{list(array.shape)}, so use .npz") from None
