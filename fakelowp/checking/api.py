"""`fakelowp.check`."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fakelowp.backends.answers import Function, leaves
from fakelowp.checking.compiled_model import clear_the_model, warn_if_nothing_is_narrow
from fakelowp.checking.decision import needing_numbers
from fakelowp.checking.defaults import backend_under_test, baseline_for
from fakelowp.checking.failure_dump import make_dump, save
from fakelowp.checking.first_fault import localise
from fakelowp.checking.gradients import checked_output_gradients, with_weights_as_inputs
from fakelowp.checking.programs import with_fallback
from fakelowp.checking.saved import saved_for
from fakelowp.checking.sides import examine
from fakelowp.checking.verdict import Result, Verdict
from fakelowp.comparison import Criterion
from fakelowp.deadlines import hypothesis_context, outside_deadline
from fakelowp.errors import Error, Mismatch, Unsupported
from fakelowp.float_flags import default_flags
from fakelowp.frontends import load_model
from fakelowp.frontends.feeds import by_name, is_torch_tensor
from fakelowp.graph import Graph, Tensors
from fakelowp.graph.rewrites import with_baselines

# For each Hypothesis test that is shrinking, the dump of its first failure.
_unshrunk: dict[tuple[object, ...], Path | None] = {}


@default_flags
def check(
    model: Any,
    feeds: Any,
    backend: Any = None,
    against: Any = None,
    criterion: str | None = None,
    *,
    init_net: Any = None,
    fallback: Any = None,
    output_gradients: Any = None,
    actual: Any = None,
) -> Result:
    """Runs a model on two backends. If they disagree, or one fails, writes a dump and raises Mismatch.

    `backend` defaults to FAKELOWP_BACKEND or the emulator, and `against` to the reference on the same
    profile, or to `exact` for a real backend. With `output_gradients`, gradients are compared too.
    `actual` takes the place of `backend`: tensors that a device saved, or a file or folder of them.
    A bound that is too wide to decide raises Error, as do outputs that are empty or all NaN. In a
    Hypothesis test, these discard the example.
    """
    __tracebackhide__ = True

    def examined() -> Result:
        graph, tensors = load_model(model, {} if feeds is None else feeds, init_net)
        device = device_of(graph.bound_to(tensors), feeds, backend, actual, criterion)
        return examine_model(graph, tensors, device, against, criterion, fallback, output_gradients)

    return concluded(examined)


def device_of(graph: Graph, feeds: Any, backend: Any, actual: Any, criterion: str | None) -> Any:
    """What is under test: saved tensors, a function of the feeds as they were given, or a backend."""
    if actual is not None:
        if backend is not None:
            raise Error("give a backend or the actual results, not both")
        return saved_for(graph, actual, criterion)
    if not callable(backend) or hasattr(backend, "supports") or isinstance(feeds, str | os.PathLike):
        return backend
    given = by_name({} if feeds is None else feeds)
    if not any(is_torch_tensor(leaf) for leaf in leaves(given)):
        return backend
    by_keyword = given.keys() == graph.inputs.keys()
    return Function(backend, [given[name] for name in (graph.inputs if by_keyword else given)])


def concluded(examined: Callable[[], Result]) -> Result:
    """Returns a pass. Dumps and raises for a failure, and raises for what is undecided."""
    __tracebackhide__ = True
    context = hypothesis_context()
    finding, message, dump = outside_deadline(lambda: _follow_up(examined(), context))()
    if finding.failed:
        raise Mismatch(message, dump)
    if finding.verdict is Verdict.INCONCLUSIVE and context:
        import hypothesis

        hypothesis.reject()
    require_decided(finding)
    return finding


def examine_model(
    graph: Graph,
    feeds: Tensors,
    backend: Any,
    against: Any,
    criterion: str | Criterion | None,
    fallback: Any,
    gradients: Any,
) -> Result:
    """As `examine`, with the defaults and the preparation that a user's model needs."""
    graph = graph.bound_to(feeds)
    loaded = with_fallback(backend_under_test() if backend is None else backend, fallback)
    warn_if_nothing_is_narrow(graph, loaded)
    if any(node.is_custom for node in graph.nodes):
        from fakelowp.library.cases import with_backward

        if against is None and with_baselines(graph) is not graph:
            against = "exact"
        graph, feeds = with_backward(graph, feeds)
    if gradients is not None:
        gradients = checked_output_gradients(graph, gradients)
        graph, feeds = with_weights_as_inputs(graph, feeds)
    other = with_fallback(baseline_for(loaded) if against is None else against, fallback)
    finding = examine(graph, feeds, loaded, other, criterion, gradients)
    if finding.failed or finding.verdict is Verdict.UNSUPPORTED:
        clear_the_model(graph, loaded, other)
    if finding.verdict is Verdict.UNSUPPORTED:
        raise Unsupported(finding.message + finding.remedy)
    return finding


def require_decided(finding: Result) -> None:
    if finding.verdict is Verdict.UNSUPPORTED:
        raise Unsupported(finding.message)
    if finding.verdict is Verdict.INCONCLUSIVE:
        is_vacuous = finding.comparison is not None and finding.comparison.is_vacuous
        remedy = (
            "inputs that give numbers"
            if is_vacuous
            else "smaller inputs, or a criterion such as allclose:RTOL,ATOL"
        )
        raise Error(f"{finding.report()}\nTo decide, use {remedy}.")


def _follow_up(finding: Result, context: Any) -> tuple[Result, str, Path | None]:
    """Under Hypothesis, the first failure is dumped, in case it never recurs. The shrunk one replaces it."""
    is_shrinking = context is not None and not context.is_final
    test = os.environ.get("PYTEST_CURRENT_TEST"), getattr(context, "wrapped_test", None)
    if not (is_shrinking and finding.failed):
        finding = localise(finding)
    if not finding.failed:
        return needing_numbers(finding), "", None
    if is_shrinking and test in _unshrunk:
        return finding, finding.headline, _unshrunk[test]
    message, dump = save(make_dump(finding, explain=not is_shrinking))
    if is_shrinking:
        _unshrunk[test] = dump
    elif context is not None and dump and (first := _unshrunk.pop(test, None)):
        shutil.rmtree(first, ignore_errors=True)
    return finding, message, dump
