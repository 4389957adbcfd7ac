"""`fakelowp.run` and `fakelowp.check`."""

import os
import shutil
import time
import warnings
from pathlib import Path
from typing import Any

from fakelowp.backends import Backend
from fakelowp.checking.defaults import DEFAULT_BACKEND, backend_under_test, baseline_for
from fakelowp.checking.examining import examine
from fakelowp.checking.finding import Finding, Verdict
from fakelowp.checking.gradients import checked_output_gradients, with_weights_as_inputs
from fakelowp.checking.judging import needing_numbers
from fakelowp.checking.localising import localise
from fakelowp.checking.recording import make_dump, save
from fakelowp.checking.reuse import Ready, keep, recall
from fakelowp.checking.running import Compiled, Outputs, profile_of, require_support, with_fallback
from fakelowp.deadlines import hypothesis_context, outside_deadline
from fakelowp.errors import BackendFailure, Error, Mismatch, Unsupported
from fakelowp.float_flags import default_flags
from fakelowp.frontends import load_model
from fakelowp.frontends.feeds import by_name, checked_feeds
from fakelowp.graph import Graph, Tensors
from fakelowp.graph.custom import with_baselines
from fakelowp.graph.precision import why_nothing_is_narrow

# For each Hypothesis test that is shrinking, the dump of its first failure.
_unshrunk: dict[tuple[object, ...], Path | None] = {}


@outside_deadline()
@default_flags
def run(
    model: Any, feeds: Any, backend: Any = DEFAULT_BACKEND, *, init_net: Any = None, fallback: Any = None
) -> Outputs:
    """The model's outputs by name; their `.placement` says which backend ran each node.

    `model` is a path, a ModelProto, a NetDef (with `init_net`) or an nn.Module. Operators that the
    backend does not support are an error, unless `fallback` names a backend for them.
    """
    given, loaded = by_name({} if feeds is None else feeds), with_fallback(backend, fallback)
    if init_net is None and (ready := recall(model, given, loaded)):
        return ready.compiled(checked_feeds(ready.graph, given))
    started = time.time_ns()
    graph, tensors = load_model(model, given, init_net)
    graph = graph.bound_to(tensors)
    try:
        try:
            require_support(loaded, graph)
        except Unsupported as error:
            raise _suggesting_fallback(str(error), fallback) from None
        _warn_if_nothing_is_narrow(graph, loaded)
        compiled = Compiled(loaded, graph)
        keep(model, given, loaded, Ready(graph, compiled), started)
        return compiled(tensors)
    except (Unsupported, BackendFailure):
        _clear_the_model(graph, loaded)
        raise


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
) -> Finding:
    """Runs a model on two backends. If they disagree, or one fails, writes a dump and raises Mismatch.

    `backend` defaults to FAKELOWP_BACKEND or the emulator, and `against` to the reference on the same
    profile, or to `exact` for a real backend. With `output_gradients`, gradients are compared too.
    A bound that is too wide to decide raises Error, as do outputs that are empty or all NaN. In a
    Hypothesis test, these discard the example.
    """
    __tracebackhide__ = True
    with outside_deadline():
        context = hypothesis_context()
        graph, tensors = load_model(model, {} if feeds is None else feeds, init_net)
        finding = examine_model(graph, tensors, backend, against, criterion, fallback, output_gradients)
        finding, message, dump = _follow_up(finding, context)
        finding = needing_numbers(finding)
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
    criterion: str | None,
    fallback: Any,
    gradients: Any,
) -> Finding:
    """As `examine`, with the defaults and the preparation that a user's model needs."""
    graph = graph.bound_to(feeds)
    loaded = with_fallback(backend_under_test() if backend is None else backend, fallback)
    _warn_if_nothing_is_narrow(graph, loaded)
    if any(node.domain for node in graph.nodes):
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
        _clear_the_model(graph, loaded, other)
    if finding.verdict is Verdict.UNSUPPORTED:
        raise _suggesting_fallback(finding.message, fallback)
    return finding


def _clear_the_model(graph: Graph, *backends: Backend) -> None:
    """Only our own engines define what an invalid model computes."""
    if not all(map(profile_of, backends)):
        from fakelowp.frontends.validation import require_valid

        require_valid(graph)


def _warn_if_nothing_is_narrow(graph: Graph, backend: Backend) -> None:
    profile, is_pinned = profile_of(backend), any(node.pinned for node in graph.nodes)
    if profile and profile.format.is_narrow and not is_pinned and (reason := why_nothing_is_narrow(graph)):
        warnings.warn(reason, stacklevel=1)


def _suggesting_fallback(message: str, fallback: Any) -> Unsupported:
    if fallback is None and " does not support " in message and "library" not in message:
        message += "; to run those elsewhere, name a fallback, as with --fallback onnxruntime"
    return Unsupported(message)


def require_decided(finding: Finding) -> None:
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


def _follow_up(finding: Finding, context: Any) -> tuple[Finding, str, Path | None]:
    """Under Hypothesis, the first failure is dumped, in case it never recurs. The shrunk one replaces it."""
    is_shrinking = context is not None and not context.is_final
    test = os.environ.get("PYTEST_CURRENT_TEST"), getattr(context, "wrapped_test", None)
    if not (is_shrinking and finding.failed):
        finding = localise(finding)
    if not finding.failed:
        return finding, "", None
    if is_shrinking and test in _unshrunk:
        return finding, finding.headline, _unshrunk[test]
    message, dump = save(make_dump(finding, explain=not is_shrinking))
    if is_shrinking:
        _unshrunk[test] = dump
    elif context is not None and dump and (first := _unshrunk.pop(test, None)):
        shutil.rmtree(first, ignore_errors=True)
    return finding, message, dump
