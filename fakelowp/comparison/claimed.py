"""Holds outputs to the precisions that a device claims: by `bound`, by `noise`, or by both."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fakelowp.comparison.bound.judgement import Yardstick
from fakelowp.comparison.judgement import Judgement
from fakelowp.comparison.noise import Noise
from fakelowp.errors import Unsupported
from fakelowp.float_flags import default_flags
from fakelowp.graph import Graph
from fakelowp.profiles import Format, Profile

# Beyond this much work, in elements, the bound takes many seconds and is wider than the noise.
_WORTH_BOUNDING = 2**24


@np.errstate(all="ignore")
@default_flags
def judge_claim(
    kind: str,
    graph: Graph,
    feeds: Mapping[str, np.ndarray],
    outputs: Mapping[str, np.ndarray],
    claimed: Profile | Format | None,
) -> dict[str, Judgement]:
    """Raises Unsupported if no criterion of `kind` can say anything."""
    yardstick = Yardstick(graph, feeds, claimed)
    if kind == "bound":
        return yardstick.within_bound(outputs)
    bounds: dict[str, Judgement] = {}
    try:
        noise = Noise(yardstick, outputs)
        if kind != "noise" and noise.work <= _WORTH_BOUNDING:
            bounds = _bounds_if_any(yardstick, outputs)
        if all(each.ok.all() for each in bounds.values()):
            noise.confirm()
    except Unsupported:
        if kind == "noise":
            raise
        return bounds or yardstick.within_bound(outputs)
    likely = noise.judgements(judges_specials=kind == "noise")
    is_wrong = not all(each.ok.all() for each in likely.values())
    if kind != "noise" and not (bounds or is_wrong or all(each.meaningful for each in likely.values())):
        bounds = _bounds_if_any(yardstick, outputs)
    if not all(each.ok.all() for each in bounds.values()):  # the noise is unconfirmed, so it only adds words
        return {name: replace(each, excess=likely[name].excess) for name, each in bounds.items()}
    return {name: _both(bounds[name], each) if bounds else each for name, each in likely.items()}


def _bounds_if_any(yardstick: Yardstick, outputs: Mapping[str, np.ndarray]) -> dict[str, Judgement]:
    try:
        return yardstick.within_bound(outputs)
    except Unsupported:
        return {}


def _both(bound: Judgement, noise: Judgement) -> Judgement:
    """Either can show an element to be right."""
    if noise.excess:
        return noise
    if bound.ok.shape != noise.ok.shape or not noise.ok.all():  # rounding has changed a shape
        return bound
    margins = min(bound.margins[0], noise.margins[0]), min(bound.margins[1], noise.margins[1])
    return replace(
        bound, undecided=bound.undecided & noise.undecided, far=bound.far & noise.far, margins=margins
    )
