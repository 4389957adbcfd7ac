"""Runs one case on two backends."""

from dataclasses import replace
from typing import Any

from fakelowp.backends import Backend
from fakelowp.backends.builtin import ProfileBackend
from fakelowp.checking.decision import judged
from fakelowp.checking.defaults import as_sent, choose_criterion, with_flags_of
from fakelowp.checking.gradients import gradients_on
from fakelowp.checking.programs import (
    Compiled,
    Outputs,
    as_backend,
    profile_of,
    require_support,
    require_work,
)
from fakelowp.checking.verdict import Result, Verdict
from fakelowp.comparison import Criterion
from fakelowp.comparison.criteria import BOTH
from fakelowp.errors import BackendFailure, Error, Unsupported
from fakelowp.float_flags import default_flags
from fakelowp.graph import Graph, Tensors
from fakelowp.graph.custom import is_registered
from fakelowp.graph.nodes import nested
from fakelowp.graph.rewrites import with_baselines
from fakelowp.records import Trait


@default_flags
def examine(
    graph: Graph,
    feeds: Tensors,
    backend: Any,
    against: Any,
    criterion: str | Criterion | None = None,
    output_gradients: Tensors | None = None,
) -> Result:
    """Whatever a backend does is a verdict; only bad input raises. Nothing is written."""
    backend, against = as_backend(backend), as_backend(against)
    backend, against = with_flags_of(against, backend), with_flags_of(backend, against)
    graph = as_sent(graph.bound_to(feeds), backend, against)
    plain = with_baselines(graph)
    _require_something_to_check(plain, backend, against)
    if criterion is None and plain is not graph:  # a custom kernel has an arithmetic of its own
        criterion = BOTH
    chosen = choose_criterion(criterion, backend, against)
    finding = Result(graph, feeds, backend, against, chosen, output_gradients)

    # Ours runs first, so that bad input is reported as such and not as a device's failure.
    sides = [(True, against, plain), (False, backend, graph)]
    if profile_of(backend) and not profile_of(against):
        sides.reverse()
    results: dict[bool, Outputs] = {}
    is_against = False
    try:
        for is_against, side, its_graph in sides:  # noqa: B007 - the handler reads is_against
            require_support(side, its_graph)
        for is_against, side, its_graph in sides:  # while the first program lives, the second has its plan
            results[is_against], _program = _run(finding, side, its_graph, input_is_sound=bool(results))
    except (Unsupported, BackendFailure) as error:
        got = {"actual": results.get(False), "expected": results.get(True)}
        finding = replace(finding, blames_against=is_against, message=str(error), **got)  # type: ignore[arg-type]
        if isinstance(error, Unsupported):
            return replace(finding, verdict=Verdict.UNSUPPORTED, remedy=error.remedy)
        return replace(finding, verdict=Verdict(error.kind), stderr=error.stderr)
    actual, expected = results[False], results[True]
    if output_gradients:
        _drop_untouched_gradients(actual, expected, graph)
    finding = judged(replace(finding, actual=actual, expected=expected, placement=actual.placement))
    if profile_of(backend) and profile_of(against) and (shared := _custom_nodes(plain)):
        note = f"Not checked, since with no baseline both sides ran the same kernel: {shared}."
        finding = replace(finding, notes=(*finding.notes, note))
    return finding


def _custom_nodes(graph: Graph) -> str:
    return ", ".join(dict.fromkeys(node.op for node in graph.nodes if node.is_custom and is_registered(node)))


def _require_something_to_check(plain: Graph, backend: Backend, against: Backend) -> None:
    if not (plain.nodes and plain.outputs):
        raise Error(f"the graph has no {'outputs' if plain.nodes else 'nodes'}, so there is nothing to check")
    both_ours = profile_of(backend) and profile_of(against)
    if not both_ours and (random := [node for node in nested(plain.nodes) if node.has(Trait.RANDOM)]):
        raise Error(
            f"{random[0]} draws at random, which no two runtimes do alike; feed its values as an input"
        )
    if both_ours and all(node.is_custom and backend.supports(node, plain) for node in plain.nodes):
        raise Error(
            f"{plain.nodes[0]} names no baseline, so both sides would run the same kernel "
            "and the check could not fail"
        )


def _run(finding: Result, backend: Backend, graph: Graph, input_is_sound: bool) -> tuple[Outputs, Compiled]:
    try:
        program = Compiled(backend, graph)
        require_work(backend, program.placement)
        outputs = program(finding.feeds)
        if finding.output_gradients:
            outputs.update(gradients_on(backend, graph, finding.feeds, finding.output_gradients))
    except (Unsupported, BackendFailure):
        raise
    except Error as error:
        if input_is_sound and isinstance(backend, ProfileBackend):
            raise BackendFailure(str(error)) from error
        raise
    return outputs, program


def _drop_untouched_gradients(actual: Tensors, expected: Tensors, graph: Graph) -> None:
    """For an input that no gradient reaches, one backend gives zeros and another nothing."""
    for own, other in ((actual, expected), (expected, actual)):
        for name in own.keys() - other.keys() - set(graph.outputs):
            if not own[name].any():
                del own[name]
