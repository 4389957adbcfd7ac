"""ONNX tensors as arrays, with their data inside the model or in a file beside it."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fakelowp.errors import Error, Unsupported
from fakelowp.graph.shapes import checked_shape

# Tensors may share bytes of a data file, but not so often that a small file fills memory.
_MAX_READS_OF_A_FILE = 4


def dtype_of(code: int, what: str) -> np.dtype:
    try:
        dtype = helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise Error(f"{what} has the unknown element type {code}") from None
    if dtype.kind in "Oc":
        raise Unsupported(f"{what} holds {'strings' if dtype.kind == 'O' else 'complex numbers'}")
    return dtype


class TensorReader:
    """Reads the tensors of the model in `file`, within whose folder any external data must lie.

    If the file is a link, the folder that it leads to will do too: Hugging Face's cache links to a
    model and its data alike.
    """

    def __init__(self, file: Path | None = None) -> None:
        self._folder = file and file.parent.resolve()
        self._allowed = (file.parent.resolve(), file.resolve().parent) if file else ()
        self.bytes_read: Counter[Path] = Counter()

    def __call__(self, tensor: onnx.TensorProto) -> np.ndarray:
        what = f"the tensor {tensor.name!r}"
        dtype = dtype_of(tensor.data_type, what)
        shape = checked_shape(tensor.dims, what)
        try:
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            size = math.prod(shape) * dtype.itemsize
            data = self._external_bytes(tensor, size, what)
            if len(data) == size:
                return np.frombuffer(data, dtype).reshape(shape)
            packed = onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=data)
            return numpy_helper.to_array(packed)
        except (ValueError, TypeError, OverflowError) as error:
            raise Error(f"{what} does not hold {list(shape)} values of {dtype}: {error}") from None

    def _external_bytes(self, tensor: onnx.TensorProto, size: int, what: str) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = str(entries.get("location", "")).replace("\\", "/")
        if not self._folder:
            raise Error(f"{what} is stored in the file {location!r}, so give the model as a path")
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or size)
        try:
            path = (self._folder / location).resolve()
            if not any(map(path.is_relative_to, self._allowed)):
                raise Error(f"{what} is stored in {location!r}, which leads outside the model's folder")
            if not path.is_file():
                raise Error(f"{what} is stored in {location!r}, which is not a file in {self._folder}")
            available = path.stat().st_size
            if not (offset >= 0 and 0 <= length <= min(size, available - offset)):
                raise Error(
                    f"{what} takes {size:,} bytes, and claims {length:,} from byte {offset:,} "
                    f"of {location!r}, which has {available:,}; is the file truncated?"
                )
            self.bytes_read[path] += length
            if self.bytes_read[path] > _MAX_READS_OF_A_FILE * available + 2**20:
                raise Error(f"the model reads {location!r} more than {_MAX_READS_OF_A_FILE} times over")
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(length)
        except (OSError, RuntimeError) as error:  # the latter is a loop of links
            raise Error(f"cannot read {location!r}, which holds {what}: {error}") from None
