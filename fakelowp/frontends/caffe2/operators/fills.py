"""The operators of init nets. Each becomes a constant."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fakelowp.errors import Error
from fakelowp.frontends.caffe2.blobs import dtype_of
from fakelowp.frontends.caffe2.draft import Site, Translator
from fakelowp.frontends.caffe2.schema import TensorProto
from fakelowp.graph.shapes import checked_shape

Shape = tuple[int, ...]
Maker = Callable[[Site, Shape], np.ndarray]


def _fill(make: Maker, site: Site) -> None:
    if not site.inputs:
        shape = site.arguments.integers("shape")
    elif site.arguments.integer("input_as_shape", 0):
        shape = site.whole_numbers("shape", 0) + site.arguments.integers("extra_shape")
    else:
        shape = site.shape(site.inputs[0]) + site.arguments.integers("extra_shape")
    site.fill(0, make(site, checked_shape(shape)))


def _shaped(values: np.ndarray, shape: Shape) -> np.ndarray:
    if values.size != math.prod(shape):
        raise Error(f"it has {values.size} values for the shape {list(shape)}")
    return values.reshape(shape)


def _given(dtype: type, site: Site, shape: Shape) -> np.ndarray:
    is_typed = dtype is np.float32 and "dtype" in site.arguments  # the others ignore that argument
    chosen = dtype_of(site.arguments.integer("dtype", 0)) if is_typed else np.dtype(dtype)
    return _shaped(site.arguments.numbers("values", chosen), shape)


def _given_bytes(site: Site, shape: Shape) -> np.ndarray:
    return _shaped(np.frombuffer(site.arguments.data("values"), np.uint8), shape)


def _with_quantisation(make: Maker, site: Site, shape: Shape) -> np.ndarray:
    site.output_quantisation()
    return make(site, shape)


def _constant(site: Site, shape: Shape) -> np.ndarray:
    value = site.arguments.as_attributes().get("value", 0.0)
    if not isinstance(value, int | float):
        raise Error("the argument 'value' must be a number")
    implied = TensorProto.INT64 if isinstance(value, int) else TensorProto.FLOAT
    with np.errstate(all="ignore"):
        return np.broadcast_to(
            np.array(value).astype(dtype_of(site.arguments.integer("dtype", implied))), shape
        )


def _random(site: Site) -> np.random.Generator:
    options = site.op.device_option
    return (
        np.random.default_rng(options.random_seed) if options.HasField("random_seed") else site.draft.random
    )


def _between(site: Site, shape: Shape, low: float, high: float) -> np.ndarray:
    return np.asarray(low + (high - low) * _random(site).random(shape, np.float32), np.float32)


def _normal(site: Site, shape: Shape, mean: float, deviation: float) -> np.ndarray:
    return np.asarray(mean + deviation * _random(site).standard_normal(shape, np.float32), np.float32)


def _uniform(site: Site, shape: Shape) -> np.ndarray:
    return _between(site, shape, site.arguments.number("min", 0), site.arguments.number("max", 1))


def _uniform_integers(site: Site, shape: Shape) -> np.ndarray:
    low, high = site.arguments.integer("min", 0), site.arguments.integer("max", 1)
    return np.asarray(_random(site).integers(low, high, shape, np.int32, endpoint=True))


def _gaussian(site: Site, shape: Shape) -> np.ndarray:
    return _normal(site, shape, site.arguments.number("mean", 0), site.arguments.number("std", 1))


def _xavier(site: Site, shape: Shape) -> np.ndarray:
    limit = math.sqrt(3 / (math.prod(shape[1:]) or 1))
    return _between(site, shape, -limit, limit)


def _msra(site: Site, shape: Shape) -> np.ndarray:
    return _normal(site, shape, 0, math.sqrt(2 / (math.prod(shape[:1] + shape[2:]) or 1)))


_MAKERS: dict[str, Maker] = {
    "GivenTensorFill": partial(_given, np.float32),
    "GivenTensorDoubleFill": partial(_given, np.float64),
    "GivenTensorFp16Fill": partial(_given, np.float16),
    "Float16ConstantFill": lambda site, shape: np.full(shape, site.arguments.number("value", 0), np.float16),
    "GivenTensorBoolFill": partial(_given, np.bool_),
    "GivenTensorInt16Fill": partial(_given, np.int16),
    "GivenTensorIntFill": partial(_given, np.int32),
    "GivenTensorInt64Fill": partial(_given, np.int64),
    "GivenTensorByteStringToUInt8Fill": _given_bytes,
    "Int8GivenTensorFill": partial(_with_quantisation, _given_bytes),
    "Int8GivenIntTensorFill": partial(_with_quantisation, partial(_given, np.int32)),
    "ConstantFill": _constant,
    "RangeFill": lambda site, shape: np.arange(math.prod(shape), dtype=np.float32).reshape(shape),
}
RANDOM: dict[str, Maker] = {
    "UniformFill": _uniform,
    "UniformIntFill": _uniform_integers,
    "GaussianFill": _gaussian,
    "XavierFill": _xavier,
    "MSRAFill": _msra,
}

OPERATORS = {
    name: Translator("like? -> Y", partial(_fill, make)) for name, make in (_MAKERS | RANDOM).items()
}
