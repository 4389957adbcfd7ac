"""Translations of the fused optimisers, which work in float32 and round once, and of GradScaler's step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fakelowp.live.translations import TRANSLATIONS, Translating, translates


@translates("amp_foreach_non_finite_check_and_unscale")
def _unscale(c: Translating, gradients: Sequence[Tensor], found: Tensor, factor: Tensor) -> None:
    for each in gradients:
        if not each.isfinite().all():
            found.fill_(1)
        each.mul_(factor.reshape(()))


def _fused(
    step: Callable[..., None],
    c: Translating,
    *lists: Sequence[Tensor],
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    **options: Any,
) -> Any:
    """The lists are the parameters, their gradients, and each kind of state."""
    if not c.func._schema.is_mutable:
        return NotImplemented
    if found_inf is not None and found_inf.item():
        return None
    wide = [[x.to(torch.promote_types(x.dtype, torch.float32)) for x in each] for each in lists]
    if grad_scale is not None:
        torch._foreach_div_(wide[1], grad_scale.reshape(()))
    step(*wide, foreach=False, fused=False, **options)
    for targets, results in zip(lists, wide, strict=True):
        for target, result in zip(targets, results, strict=True):
            if target is not result:
                target.copy_(result)
    return None


def _counted(step: Callable[..., None], *lists: Sequence[Tensor], **options: Any) -> None:
    """A fused call is given counts that include this step, where a plain one adds it."""
    step(*lists[:-1], [torch.tensor(count.item() - 1) for count in lists[-1]], **options)


def _sgd(weights: Any, gradients: Any, momenta: Any, *, is_first_step: bool, **options: Any) -> None:
    updated: list[Any] = [None] * len(weights) if is_first_step or not momenta else momenta
    sgd(weights, gradients, updated, **options)
    for momentum, first in zip(momenta, updated, strict=False) if is_first_step else ():
        momentum.copy_(first)


TRANSLATIONS |= {
    "fused_adam": partial(_fused, partial(_counted, adam)),
    "fused_adamw": partial(_fused, partial(_counted, adam, decoupled_weight_decay=True)),
    "fused_adagrad": partial(_fused, partial(_counted, adagrad)),
    "fused_sgd": partial(_fused, _sgd),
}
