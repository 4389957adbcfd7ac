"""Records of the Fourier transforms, which are library functions, and of the operators that make signals."""

from collections.abc import Callable
from functools import partial
from typing import Any
from zlib import crc32

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.builder import TRIPS, Builder
from fakelowp.graph.shapes import Shape, axis_of, checked_shape
from fakelowp.operators.bodies import composite, made, reshaped
from fakelowp.records import Role, Trait

DATA, INDEX = Role.DATA, Role.INDEX
Array = np.ndarray


def transform(x: Array, length: Array | None, axis: Array | None, *, inverse: int, onesided: int) -> Array:
    """In float64. The last axis holds the real part, and perhaps the imaginary one."""
    along, x = axis_of(-2 if axis is None else axis.item(), x.ndim), x.astype(np.float64)
    if x.shape[-1] not in (1, 2) or along == x.ndim - 1:
        raise Error(f"the last axis must hold a real or a complex number, but the shape is {list(x.shape)}")
    size = None if length is None else checked_shape((*np.delete(x.shape, along), length.item()))[-1]
    signal = x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]
    if inverse and onesided:
        y = np.fft.irfft(signal, size, along)[..., None]
    else:
        spectrum = (np.fft.ifft if inverse else np.fft.rfft if onesided else np.fft.fft)(signal, size, along)
        y = np.stack([spectrum.real, spectrum.imag], -1)
    # What is left of a sum that cancels differs between builds of NumPy.
    return np.where(np.abs(y) < 2.0**-46 * np.abs(y).max((along, -1), keepdims=True, initial=0), 0, y)


@composite("DFT", roles=(DATA, INDEX), since={"": 20})
def _dft(b: Builder, x: str, length: str = "", axis: str = "", *, inverse: int = 0, onesided: int = 0) -> str:
    return b.host(partial(transform, inverse=inverse, onesided=onesided), x, length, axis, result="data")


@composite("STFT", roles=(DATA, INDEX, DATA, INDEX))
def _stft(b: Builder, x: str, hop: str, window: str = "", length: str = "", *, onesided: int = 1) -> str:
    total, stride = b.shape(x)[1], b.value(hop).item()
    size = b.value(length).item() if length else b.shape(window)[0] if window else total
    if not (0 < size <= total and stride > 0):
        raise Error(f"a signal of {total} samples has no frames of {size}, {stride} apart")
    checked_shape((total // stride, size), "its frames")
    if b.rank(x) == 2:  # as torch exports a real signal, and ONNX Runtime allows
        x = b("Unsqueeze", x, [2])
    frames = b("Gather", x, np.arange(0, total - size + 1, stride)[:, None] + np.arange(size), axis=1)
    frames = b("Mul", frames, reshaped(b, window, (size, 1)), step="windowed") if window else frames
    return b("DFT", frames, onesided=onesided, step="spectrum")


def _cosines(b: Builder, size: str, periodic: int, *weights: float) -> str:
    (count,) = checked_shape([b.value(size).item()])
    angles = 2 * np.pi * np.arange(count) / max(count - 1 + bool(periodic), 1)
    values = np.sum([weight * np.cos(at * angles) for at, weight in enumerate(weights)], axis=0)
    return made(b, np.where(np.abs(values) < 2.0**-46, 0, values))


_table = partial(composite, traits=Trait.NONE, roles=(INDEX,), typed_by="output_datatype")


@_table("HannWindow")
def _hann(b: Builder, size: str, *, periodic: int = 1, output_datatype: int = 1) -> str:
    return _cosines(b, size, periodic, 0.5, -0.5)


@_table("BlackmanWindow")
def _blackman(b: Builder, size: str, *, periodic: int = 1, output_datatype: int = 1) -> str:
    return _cosines(b, size, periodic, 0.42, -0.5, 0.08)


@_table("HammingWindow")
def _hamming(
    b: Builder,
    size: str,
    *,
    periodic: int = 1,
    output_datatype: int = 1,
    alpha: float = 25 / 46,
    beta: float = 21 / 46,
) -> str:
    return _cosines(b, size, periodic, alpha, -beta)


@_table("MelWeightMatrix")
def _mel(b: Builder, *inputs: str, output_datatype: int = 1) -> str:
    bands, length, rate, lowest, highest = (b.value(each).item() for each in inputs)
    bins, _ = checked_shape((length // 2 + 1, bands))
    mels = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), bands + 2, endpoint=False)
    edges, at = (length + 1) * (700 * np.expm1(mels)) // rate, np.arange(bins)[:, None]
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    sides = np.where(at < peak, (at - low) / (peak - low), (high - at) / (high - peak))
    return made(b, np.where(at == peak, 1, np.where((low < at) & (at < high), sides, 0)))


def _source(b: Builder, seed: float | None) -> np.random.RandomState:
    """NumPy promises that this kind will never change. Without a seed, the node's name is one."""
    words = b.node.name if seed is None else repr(seed), *map(str, TRIPS.get())
    return np.random.RandomState(crc32(" ".join(words).encode(errors="replace")))


def _noise(name: str, draw: Callable[..., Array], **defaults: float) -> None:
    def alone(b: Builder, *, shape: Shape, dtype: int = 1, seed: float | None = None, **given: float) -> str:
        return made(b, draw(_source(b, seed), *(defaults | given).values(), checked_shape(shape)))

    def like(b: Builder, x: str, *, dtype: int = 0, seed: float | None = None, **given: float) -> str:
        return made(b, draw(_source(b, seed), *(defaults | given).values(), b.shape(x)), x)

    _random(name)(alone)
    _random(f"{name}Like")(like)


_random: Any = partial(composite, traits=Trait.RANDOM, typed_by="dtype")
_noise("RandomNormal", np.random.RandomState.normal, mean=0, scale=1)
_noise("RandomUniform", np.random.RandomState.uniform, low=0, high=1)


@_random("Bernoulli")
def _bernoulli(b: Builder, x: str, *, dtype: int = 0, seed: float | None = None) -> str:
    hits = b.host(np.less, b.constant(_source(b, seed).uniform(size=b.shape(x))), x)
    return b("Cast", hits, to=dtype or 1)


@_random("Multinomial")
def _multinomial(
    b: Builder, x: str, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> str:
    draws = _source(b, seed).uniform(size=checked_shape((b.shape(x)[0], sample_size)))

    def classes(totals: Array) -> Array:
        rows = zip(totals.astype(np.float64), draws, strict=True)
        return np.array([np.searchsorted(row[:-1], row[-1] * each, "right") for row, each in rows], np.int64)

    return b("Cast", b.host(classes, b("CumSum", b("Softmax", x), np.array(1), step="cumulative")), to=dtype)
