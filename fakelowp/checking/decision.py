"""From two sets of outputs to a verdict."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from fakelowp.backends import Backend
from fakelowp.backends.protocol import abilities_of
from fakelowp.checking.defaults import narrow_profile
from fakelowp.checking.gradients import backward_case
from fakelowp.checking.programs import profile_of
from fakelowp.checking.verdict import Result, Verdict
from fakelowp.comparison import Comparison
from fakelowp.comparison.criteria import CLAIMS, EXACT
from fakelowp.comparison.judgement import Judgement
from fakelowp.comparison.tensor import Source
from fakelowp.errors import Unsupported
from fakelowp.graph import Graph, Tensors
from fakelowp.graph.precision import float_formats, is_mixed
from fakelowp.graph.rewrites import with_baselines
from fakelowp.operators.backward import gradient_name
from fakelowp.printing import one_line
from fakelowp.profiles import Format, Profile
from fakelowp.profiles.formats import format_of


def judged(finding: Result) -> Result:
    """Gives a finding in which both sides ran its comparison and its verdict."""
    assert finding.actual is not None and finding.expected is not None
    if finding.criterion.kind not in CLAIMS:
        comparison = Comparison.of(finding.actual, finding.expected, finding.criterion, _sources(finding))
        comparison = _with_narrowed_types(comparison, finding)
        return replace(finding, comparison=comparison, verdict=_verdict(comparison))
    result = _under_claim(finding, blames_against=False)
    if result.failed or _is_baseline(finding):
        return result
    other = _under_claim(finding, blames_against=True)
    return other if other.failed or (result.ok and not other.ok) else result


def needing_numbers(finding: Result) -> Result:
    """A model whose outputs are empty or all NaN has shown nothing, though it may as one case of many."""
    if not (finding.ok and finding.comparison is not None and finding.comparison.is_vacuous):
        return finding
    return replace(finding, verdict=Verdict.INCONCLUSIVE, message=finding.comparison.assurance)


def _is_baseline(finding: Result) -> bool:
    """Whether `against` need not be in the bound. `exact` always is, so what faces it is under test."""
    backend_is_exact = profile_of(finding.backend) and not narrow_profile(finding.backend)
    return bool(profile_of(finding.against)) and not (backend_is_exact and narrow_profile(finding.against))


def _verdict(comparison: Comparison) -> Verdict:
    return Verdict.PASS if comparison.ok else Verdict.WRONG_ANSWER


def _with_narrowed_types(comparison: Comparison, finding: Result) -> Comparison:
    """A wider side is rounded to the other's dtype, so a real backend could lower the bar by choosing it."""
    graph, problems = finding.graph, {}
    for backend, outputs in ((finding.backend, finding.actual), (finding.against, finding.expected)):
        if not outputs or _source(backend, graph).may_be_wider:
            continue
        types = {gradient_name(name): type for name, type in graph.inputs.items()} | dict(graph.types)
        for name, array in outputs.items():
            dtype = types[name].dtype if name in types else None
            own, declared = format_of(array.dtype), format_of(dtype)
            if own and declared and not own.holds(declared):
                problems[name] = f"{backend.name} gave {array.dtype}, but the graph declares {dtype}"
    return replace(comparison, problems={**comparison.problems, **problems}) if problems else comparison


def _sources(finding: Result, swapped: bool = False) -> tuple[Source, Source]:
    first, second = (_source(each, finding.graph) for each in (finding.backend, finding.against))
    return (second, first) if swapped else (first, second)


def _source(backend: Backend, graph: Graph) -> Source:
    if converted := abilities_of(backend).format:
        return Source(True, converted)
    profile = profile_of(backend)
    return Source(profile is not None, profile.format if profile and not is_mixed(graph) else None)


def _under_claim(finding: Result, blames_against: bool) -> Result:
    assert finding.actual is not None and finding.expected is not None
    backend = finding.against if blames_against else finding.backend
    own, other = (finding.expected, finding.actual) if blames_against else (finding.actual, finding.expected)
    # With no profile named, the claim is the graph's own type, which `format=` converts.
    claim = finding.criterion.profile or abilities_of(backend).format
    judgements, unbounded = _judgements(finding, own, claim)

    def only(outputs: Tensors) -> Tensors:
        return {name: array for name, array in outputs.items() if name in judgements or name not in own}

    sources = _sources(finding, blames_against)
    comparison = Comparison.of(only(own), only(other), finding.criterion, sources, judgements)
    comparison = _with_narrowed_types(comparison, finding)
    result = replace(finding, comparison=comparison, blames_against=blames_against)
    if not comparison.ok:
        return replace(result, verdict=Verdict.WRONG_ANSWER, notes=_hint(finding, backend))
    far = {name: int(each.far.sum()) for name, each in judgements.items() if not each.meaningful}
    if not (unbounded or far):
        return result
    kind = finding.criterion.kind.partition("+")[0]
    reason = unbounded or (
        f"{sum(far.values()):,} of {comparison.size:,} elements are far from the exact result or not finite, "
        f"but the {kind} on {_listed(far)} is too wide to tell right from wrong"
    )
    figures = Comparison.of(own, other, EXACT, sources) if unbounded else comparison
    return replace(result, verdict=Verdict.INCONCLUSIVE, message=reason, comparison=figures)


def _judgements(
    finding: Result, outputs: Tensors, claim: Profile | Format | None
) -> tuple[Mapping[str, Judgement], str]:
    """What the bound says of each output, and why it says nothing of some."""
    from fakelowp.comparison.claimed import judge_claim

    graph, judge = with_baselines(finding.graph), partial(judge_claim, finding.criterion.kind)
    judgements: dict[str, Judgement] = {}
    try:
        judgements |= judge(graph, finding.feeds, {name: outputs[name] for name in graph.outputs}, claim)
        if finding.output_gradients:
            backward, feeds = backward_case(graph, finding.feeds, finding.output_gradients)
            backward = backward.pruned([name for name in backward.outputs if name in outputs])
            judgements |= judge(backward, feeds, {name: outputs[name] for name in backward.outputs}, claim)
    except Unsupported as reason:
        return judgements, one_line(f"{_nothing(finding)}: {reason}")
    unjudged = [name for name in outputs if name not in judgements and outputs[name].any()]
    return judgements, f"{_nothing(finding)} on {_listed(unjudged)}" if unjudged else ""


def _nothing(finding: Result) -> str:
    return "there is no estimate of the noise" if finding.criterion.kind == "noise" else "there is no bound"


def _listed(names: Iterable[str]) -> str:
    return one_line(", ".join([*names][:4]))


def _hint(finding: Result, backend: Backend) -> tuple[str, ...]:
    """A profile that is narrower than the graph fails the graph's own bound as a matter of course."""
    profile = narrow_profile(backend)
    formats = float_formats(finding.graph)
    if all(node.is_custom for node in finding.graph.nodes):  # a profile rounds nothing there
        return ()
    if finding.criterion.profile or not profile or len(formats) != 1 or profile.format.holds(*formats):
        return ()
    return (
        f"The bound is that of the graph's own type, {formats.pop()}. "
        f"To allow for {profile.format}, use the criterion {finding.criterion.kind}:{profile.name}.",
    )
