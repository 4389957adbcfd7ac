"""`fakelowp.assert_close`."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fakelowp.backends.answers import Function, Saved, is_tensor, named_results
from fakelowp.checking.api import concluded, examine_model
from fakelowp.checking.verdict import Result, Verdict
from fakelowp.comparison import Criterion, parse_criterion
from fakelowp.comparison.criteria import BOTH, CLAIMS
from fakelowp.comparison.ulps import holds
from fakelowp.errors import BackendFailure, Error
from fakelowp.float_flags import default_flags, process_flags
from fakelowp.frontends import load_model
from fakelowp.frontends.feeds import as_array, is_torch_tensor
from fakelowp.graph import Graph, Tensors
from fakelowp.graph.precision import float_formats, is_mixed
from fakelowp.profiles import Format, Profile, load_builtin, load_profile
from fakelowp.profiles.formats import BF16, FP16, FP32, FP64, format_of
from fakelowp.records import Trait


@default_flags
def assert_close(
    actual: Any,
    reference: Any,
    *inputs: Any,
    profile: str | os.PathLike[str] | Profile | None = None,
    criterion: str | None = None,
) -> Result:
    """Dumps and raises Mismatch unless rounding explains how `actual` differs from `reference(*inputs)`.

    `reference` is a torch function, a module or a model. `actual` is the result, or a function of the same
    inputs. Each step may round to the result's type, with sums in fp32, unless `profile` claims otherwise.
    """
    __tracebackhide__ = True
    return concluded(partial(examine_closeness, actual, reference, inputs, profile, criterion))


@default_flags
def examine_closeness(
    actual: Any, reference: Any, inputs: Sequence[Any], profile: Any, criterion: str | None
) -> Result:
    chosen = BOTH if criterion is None else parse_criterion(criterion)
    if profile is not None and chosen.profile:
        raise Error(f"the criterion {chosen} names a profile, so leave out profile=")
    named = chosen.profile if profile is None else load_profile(profile)
    graph, feeds = _loaded(reference, inputs)
    results = _results(actual, graph, inputs)
    operands = _coarsest([*feeds.values(), *(x for x in graph.constants.values() if x.ndim > 1)])
    claimed = _fitted(graph, named, operands, results) if named else _usual_claim(graph, operands, results)
    format = claimed.format if isinstance(claimed, Profile) else claimed

    def judged(format: Format | None, claimed: Profile | Format | None) -> Result:
        device = Function(actual, inputs, format, results) if callable(actual) else Saved(results, format)
        if chosen.kind not in CLAIMS:
            return examine_model(graph, feeds, device, claimed if named else "exact", chosen, None, None)
        claim = Criterion(chosen.kind, profile=claimed if isinstance(claimed, Profile) else None)
        return examine_model(graph, feeds, device, "exact", claim, None, None)

    finding = judged(format, claimed)
    # A normalisation that is written out in steps rounds its statistics too. That excuses no overflow.
    normalises = any(node.has(Trait.NORMALISES) for node in graph.nodes)
    if finding.failed and normalises and chosen.kind in CLAIMS and claimed in (FP16, BF16):
        stepwise = load_builtin(f"fp16-acc32,format={format},steps=narrow,cast=all")
        return again if (again := judged(format, stepwise)).ok else finding
    # A reference that widens its squares has said that they do not overflow.
    if finding.verdict is Verdict.INCONCLUSIVE and not named and is_mixed(graph):
        declared = all(graph.types[name].dtype == results[name].dtype for name in graph.outputs)
        return judged(None, None) if declared and FP64 not in float_formats(graph) else finding
    return finding


def _loaded(reference: Any, inputs: Sequence[Any]) -> tuple[Graph, Tensors]:
    if not callable(reference):
        if is_tensor(reference):
            raise Error(
                "the reference must be a function, a module or a model; fakelowp.compare takes two arrays"
            )
        inputs = inputs[0] if len(inputs) == 1 and not is_tensor(inputs[0]) else tuple(inputs)
    else:
        inputs = tuple(
            as_array(x, "an input") if is_tensor(x) and not is_torch_tensor(x) else x for x in inputs
        )
    graph, feeds = load_model(reference, inputs)
    return graph.bound_to(feeds), {name: x.copy() for name, x in feeds.items()}  # a kernel may work in place


def _results(actual: Any, graph: Graph, inputs: Sequence[Any]) -> Tensors:
    """An exception from the kernel is the caller's own, and so is left to reach them."""
    if callable(actual):
        with process_flags:
            actual = actual(*inputs)
    try:
        results = named_results(actual, graph.outputs)
    except BackendFailure as error:
        raise Error(f"the result does not fit: {error}") from None
    return {name: as_array(results[name], f"the result {name!r}").copy() for name in graph.outputs}


def _coarsest(arrays: list[np.ndarray]) -> Format:
    formats = filter(None, (format_of(array.dtype) for array in arrays))
    return min(formats, key=lambda each: each.mantissa_bits, default=FP32)


def _usual_claim(graph: Graph, operands: Format, results: Tensors) -> Profile | Format | None:
    """The reference says what to compute. Its own casts, such as to float64, claim nothing."""
    stored = _coarsest([*results.values()])
    if stored in (FP16, BF16):
        return stored
    if stored.is_narrow:  # fp8 is only stored
        return operands if operands in (FP16, BF16) else FP32
    if operands not in (FP16, BF16):
        return FP64 if operands == stored == FP64 else FP32
    if all(format_of(graph.types[name].dtype) in (operands, None) for name in graph.outputs):
        return operands
    return load_builtin("fp32").with_knobs(cast="all", activations=operands, weights=operands)


def _fitted(graph: Graph, profile: Profile, operands: Format, results: Tensors) -> Profile:
    """Products read the inputs' narrow type, unless the profile names a format. All else has the result's."""
    own = profile.arithmetic()
    if "format" in profile.everywhere or not (operands.is_narrow and own.format.is_narrow):
        operands = own.format
    stored = _coarsest([*results.values()])
    values = (x.astype(np.float64) for x in results.values() if format_of(x.dtype))
    if not stored.is_narrow and all(holds(operands, x) for x in values) and operands.mantissa_bits >= 7:
        stored = operands  # narrow results that were widened
    knobs: dict[str, Any] = (
        {} if stored == own.format else {"format": min(stored, FP32, key=lambda each: each.mantissa_bits)}
    )
    if stored != operands and operands.is_narrow and not (own.activations or own.weights):
        knobs |= {"activations": operands, "weights": operands, "accumulator": own.accumulator or operands}
    factors = {name for node in graph.nodes if node.has(Trait.PRODUCT) for name in node.inputs[:2]}
    if own.scalings and factors.isdisjoint(graph.constant_names):  # a kernel's weight is one of its inputs
        knobs["scaled_products"] = "all"
    return profile.with_knobs(cast="all", **knobs)
