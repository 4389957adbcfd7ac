"""Records of the normalisations."""

from math import prod
from typing import Any

from fakelowp.errors import Error
from fakelowp.graph.shapes import axis_of, require_broadcast
from fakelowp.records import Role, Trait, record


def _check_channels(x: Any, *parameters: Any, num_groups: int | None = None, **_: Any) -> None:
    if not x.ndim:
        raise Error("the input needs a batch axis")
    channels = x.shape[1] if x.ndim > 1 else 1
    for name, parameter in zip(("scale", "bias", "mean", "variance"), parameters, strict=False):
        if parameter.shape != (channels,):
            raise Error(f"{name} has shape {list(parameter.shape)}, but the input has {channels} channels")
    if len(parameters) == 2 and x.ndim < 2:
        raise Error(f"the input needs a batch and a channel axis, but has shape {list(x.shape)}")
    if num_groups is not None and (num_groups < 1 or channels % num_groups):
        raise Error(f"{channels} channels cannot be cut into {num_groups} groups")


def _check_rows(x: Any, *parameters: Any, axis: int, **_: Any) -> None:
    axis_of(axis, x.ndim)
    for name, parameter in zip(("the scale", "the bias"), parameters, strict=False):
        if parameter is not None:
            require_broadcast(name, parameter.shape, x.shape)


def check_flat_rows(x: Any, *parameters: Any, axis: int, **_: Any) -> None:
    """Caffe2 fixes only the size of gamma and beta."""
    size = prod(x.shape[axis_of(axis, x.ndim) :])
    for name, parameter in zip(("gamma", "beta"), parameters, strict=False):
        if parameter is not None and parameter.size != size:
            raise Error(f"{name} has {parameter.size} values, but a row has {size}")


def _flat_row_shapes(x: Any, *_: Any, axis: int, **attributes: Any) -> list[Any]:
    return [x, *[x and (*x[:axis], 1)] * 2]


NORMALISES = Trait.COMPUTES | Trait.NORMALISES | Trait.SUMS
_LAYER = NORMALISES | Trait.WEIGHTED
_ROWS: dict[str, Any] = {
    "attributes": {"axis": -1, "epsilon": 1e-5},
    "ignores": ("stash_type",),
    "check": _check_rows,
}
FLAT_ROWS: dict[str, Any] = {
    "attributes": {"axis": 1, "epsilon": 1e-5},
    "recipe": "layer_norm",
    "shapes": _flat_row_shapes,
}

record(
    "BatchNormalization",
    _LAYER | Trait.FOLDS,
    attributes={"epsilon": 1e-5, "momentum": 0.9, "training_mode": 0},
    roles=(Role.DATA, Role.PARAMETER, Role.PARAMETER, Role.STATISTIC, Role.VARIANCE),
    unrounded=(4,),
    recipe="batch_norm",
    aliases=("SpatialBN",),
    check=_check_channels,
)
record(
    "LayerNormalization",
    _LAYER | Trait.FOLDS | Trait.ONE_PASS_VARIANCE,
    results=("data", "statistic"),
    recipe="layer_norm",
    **_ROWS,
)
record("RMSNormalization", _LAYER, **_ROWS)
record("InstanceNormalization", _LAYER, attributes={"epsilon": 1e-5}, check=_check_channels)
record(
    "GroupNormalization",
    _LAYER | Trait.ONE_PASS_VARIANCE,
    attributes={"epsilon": 1e-5},
    ignores=("stash_type",),
    since={"": 21},
    check=_check_channels,
)
record(
    "LayerNorm", NORMALISES | Trait.FOLDS | Trait.OWN, results=("float",), check=check_flat_rows, **FLAT_ROWS
)
