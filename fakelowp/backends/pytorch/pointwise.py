"""Elementwise operators, activations and reductions, as torch computes them."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fakelowp.errors import Unsupported

Operator = Callable[..., Any]

_UNARY = {
    **{
        op: getattr(torch, op.lower())
        for op in ("Neg", "Abs", "Sign", "Floor", "Ceil", "Round", "Reciprocal")
    },
    **{op: getattr(torch, op.lower()) for op in ("Sqrt", "Exp", "Log", "Tanh", "Erf", "Sin", "Cos", "IsNaN")},
    **{op: getattr(torch, op.lower()) for op in ("Expm1", "Log1p", "Tan", "Asin", "Acos", "Atan")},
    **{op: getattr(torch, op.lower()) for op in ("Sinh", "Cosh", "Asinh", "Acosh", "Atanh")},
    **{
        op: getattr(functional, op.lower())
        for op in ("Relu", "Sigmoid", "HardSwish", "Softplus", "Softsign", "Mish")
    },
    "Not": torch.logical_not,
}
_BINARY = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Equal": torch.eq,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
}
_SELU = 1.67326319217681884765625, 1.05070102214813232421875


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    """torch has one slope for each entry of axis 1, so the slope's axes are gathered there."""
    sizes = (1,) * (x.ndim - slope.ndim) + tuple(slope.shape)
    axes = [axis for axis, size in enumerate(sizes) if size != 1]
    if not axes or axes == [1]:
        return functional.prelu(x, slope.reshape(-1))
    moved = x.movedim(axes, list(range(x.ndim - len(axes), x.ndim)))
    rows = math.prod(moved.shape[: x.ndim - len(axes)])
    result = functional.prelu(moved.reshape(rows, slope.numel()), slope.reshape(-1))
    return result.reshape(moved.shape).movedim(list(range(x.ndim - len(axes), x.ndim)), axes)


def _selu(x: Tensor, *, alpha: float = _SELU[0], gamma: float = _SELU[1]) -> Tensor:
    return torch.ops.aten.elu(x, alpha, gamma)


def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if math.isclose(alpha, 1 / 6, rel_tol=2**-23) and beta == 0.5:
        return functional.hardsigmoid(x)
    return torch.add(torch.tensor(beta), x, alpha=alpha).clamp(0, 1).to(x.dtype)


def _swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    if alpha != 1:
        raise Unsupported("torch's SiLU has no alpha")
    return functional.silu(x)


def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x if low is None and high is None else torch.clamp(x, low, high)


def _reduction(function: Operator) -> Operator:
    def operator(
        x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = [] if axes is None else axes.reshape(-1).tolist()
        if not chosen and (noop_with_empty_axes or not x.ndim):
            return function(x.unsqueeze(0), dim=[0], keepdim=False).to(x.dtype)
        return function(x, dim=chosen or list(range(x.ndim)), keepdim=bool(keepdims)).to(x.dtype)

    return operator


def _product(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    """torch multiplies along one axis only."""
    axes = sorted(axis % x.ndim for axis in dim)
    result = x.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1).prod(0)
    return reduce(torch.unsqueeze, axes, result) if keepdim else result


def _extreme(function: Operator, x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    if any(x.shape[axis] == 0 for axis in dim):
        raise Unsupported("torch has no maximum or minimum of nothing")
    return function(x, dim=dim, keepdim=keepdim)


def _cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    dim = int(axis)
    ordered = x.flip(dim) if reverse else x
    if exclusive and x.shape[dim]:
        ordered = torch.cat(
            [torch.zeros_like(x.narrow(dim, 0, 1)), ordered.narrow(dim, 0, x.shape[dim] - 1)], dim
        )
    sums = torch.cumsum(ordered, dim, dtype=x.dtype)
    return sums.flip(dim) if reverse else sums


def _unary(function: Operator) -> Operator:
    return lambda x: function(x)


def _binary(function: Operator) -> Operator:
    return lambda a, b: function(a, b)


def _stacked(*terms: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*terms))


POINTWISE: dict[str, Operator] = {
    **{op: _unary(function) for op, function in _UNARY.items()},
    **{op: _binary(function) for op, function in _BINARY.items()},
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Pow": lambda a, b: torch.pow(a, b).to(a.dtype),
    "Mod": lambda a, b, *, fmod=0: (torch.fmod if fmod else torch.remainder)(a, b),
    "Sum": lambda *terms: _stacked(*terms).sum(0, dtype=terms[0].dtype),
    "Mean": lambda *terms: _stacked(*terms).mean(0),
    "Max": lambda *terms: reduce(torch.maximum, terms),
    "Min": lambda *terms: reduce(torch.minimum, terms),
    "Clip": _clip,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "PRelu": _prelu,
    "Elu": lambda x, *, alpha=1.0: functional.elu(x, alpha),
    "Selu": _selu,
    "HardSigmoid": _hard_sigmoid,
    "Swish": _swish,
    "Gelu": lambda x, *, approximate="none": functional.gelu(x, approximate=approximate),
    "Logit": lambda x, *, epsilon=1e-6: torch.logit(x, epsilon),
    "Softmax": lambda x, *, axis=-1: torch.softmax(x, axis),
    "LogSoftmax": lambda x, *, axis=-1: torch.log_softmax(x, axis),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMax": _reduction(partial(_extreme, torch.amax)),
    "ReduceMin": _reduction(partial(_extreme, torch.amin)),
    "ReduceProd": _reduction(_product),
    "ReduceSumSquare": _reduction(lambda x, **where: x.square().sum(**where)),
    "ReduceL1": _reduction(partial(torch.linalg.vector_norm, ord=1)),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceLogSum": _reduction(lambda x, **where: x.sum(**where).log()),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "CumSum": _cumulative_sum,
}
