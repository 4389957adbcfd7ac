"""Scans each sample, and merges what they show."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fakelowp.backends import Backend, load_backend
from fakelowp.backends.builtin import Emulator
from fakelowp.checking import require_support, with_fallback
from fakelowp.errors import Error
from fakelowp.float_flags import default_flags
from fakelowp.frontends.loading import Sample, load_samples
from fakelowp.graph import Graph, Node
from fakelowp.graph.nodes import list_by_operator, nested
from fakelowp.graph.precision import cast_rule, cast_taken, describe_cast, why_nothing_is_narrow
from fakelowp.graph.rewrites import rewrite
from fakelowp.profiles import Profile, load_profile
from fakelowp.scanning.causes import Causes
from fakelowp.scanning.effects import Experiments
from fakelowp.scanning.layers import first_alike
from fakelowp.scanning.measures import ERROR, describe_error, is_float, plain
from fakelowp.scanning.metrics import Loss, Metric
from fakelowp.scanning.result import Finding, NodeFigures, Scan
from fakelowp.scanning.stepping import QUANTISING, Stepper
from fakelowp.scanning.survey import Survey, skipped_nodes, survey
from fakelowp.scanning.trial import RESULT
from fakelowp.scanning.truth import Truth, nothing_judged

TOLERANCE = 0.02


@default_flags
def scan(
    model: Any,
    feeds: Any,
    profile: str | os.PathLike[str] | Profile = "fp16",
    *,
    tolerance: float = TOLERANCE,
    fallback: str | Backend | None = None,
    init_net: Any = None,
    metric: str | Loss | None = None,
) -> Scan:
    """Runs a model under a profile beside a run in fp32, and finds the causes of their difference.

    `feeds` is one sample of inputs, or a list of them. A finding is harmful if it puts the outputs' error
    past `tolerance`. `metric` measures that: "error", "top1", "kl", "cosine", or a function of (got, true)
    that gives a loss. Unsupported operators are an error unless `fallback` runs them.
    """
    request = Request.load(profile, tolerance, metric, fallback)
    result = scan_samples(load_samples(model, feeds, init_net), request)
    return replace(result, model=Path(model).name) if isinstance(model, str | os.PathLike) else result


@dataclass(frozen=True)
class Request:
    """What `scan` or `fix` is asked."""

    profile: Profile
    tolerance: float
    metric: Metric
    fallback: Backend | None

    @classmethod
    def load(cls, profile: Any, tolerance: float, metric: str | Loss | None, fallback: Any) -> "Request":
        if not (isinstance(tolerance, int | float) and 0 <= tolerance < float("inf")):
            raise Error(f"the tolerance must be an error of 0 or more, such as 0.02, not {tolerance!r}")
        second = None if fallback is None else load_backend(fallback)
        return cls(load_profile(profile), tolerance, Metric.load(metric), second)

    def check(self, samples: Sequence[Sample]) -> None:
        backend = with_fallback(Emulator(self.profile), self.fallback)
        for sample in samples:
            if reason := why_nothing_is_narrow(sample.graph, self.profile):
                raise Error(reason)
            require_support(backend, sample.graph.bound_to(sample.feeds))

    def begin(self, samples: Sequence[Sample], index: int) -> tuple[Stepper, Truth]:
        """Runs one sample in fp32."""
        sample, title = samples[index], f"{self.profile}, sample {index + 1} of {len(samples)}"
        graph = rewrite(sample.graph.bound_to(sample.feeds), self.profile)
        stepper = Stepper(graph, self.profile, self.fallback, title)
        truth = Truth(stepper, sample.feeds, self.metric)
        if self.metric.function and (loss := max(truth.errors(truth.outputs).values())) > self.tolerance:
            raise Error(
                f"{self.metric.name} gives {loss:.3g} for the true outputs themselves, which is past the "
                "tolerance; a metric is a loss, and near 0 where its arguments agree"
            )
        return stepper, truth


@np.errstate(all="ignore")
def scan_samples(samples: Sequence[Sample], request: Request) -> Scan:
    request.check(samples)
    profile, tolerance, metric = request.profile, request.tolerance, request.metric.name
    findings: dict[tuple[str, str], Finding] = {}
    nodes: dict[str, NodeFigures] = {}
    errors: dict[str, float] = {}
    notes: list[str] = []
    ran: set[str] = set()
    judged, relative, resized = 0, 0.0, False
    for index, sample in enumerate(samples):
        stepper, truth = request.begin(samples, index)
        seen = survey(stepper, sample.feeds, truth)
        experiments = Experiments(stepper, sample.feeds, truth)
        causes = Causes(experiments, seen, tolerance, first_alike(stepper.graph)).findings()
        judged, relative = judged + sum(truth.judged.values()), max(relative, seen.relative_error)
        ran |= seen.ran
        resized |= not seen.resized_at.keys().isdisjoint(truth.outputs)
        for each in [*causes, *_nans_of_fp32(stepper.graph, sample, seen)]:
            finding = replace(each, sample=index, metric=metric)
            key = finding.node, finding.event
            findings[key] = min(findings.get(key, finding), finding, key=_rank)
        for figures in seen.nodes.values():
            nodes[figures.name] = figures.merged(nodes.get(figures.name, figures))
        errors |= {name: max(error, errors.get(name, 0.0)) for name, error in seen.errors.items()}
        where = f" (sample {index + 1})" * (len(samples) > 1)
        notes += [*seen.notes, *(f"{note}{where}." for note in _notes(sample, truth, seen, causes))]
    if not judged and not any(errors.values()):
        raise nothing_judged(truth)
    graph = samples[0].graph
    if metric != ERROR:
        notes.append(f"The outputs' relative error is {describe_error(relative)}.")
        if others := [repr(name) for name, x in truth.outputs.items() if not request.metric.applies_to(x)]:
            notes.append(f"{metric} needs rows of floats, so the relative error judges {', '.join(others)}.")
    if foreign := not_emulated(graph, profile):
        notes.append(
            f"These ran in their declared types, and were not examined: {list_by_operator(foreign)}."
        )
    if skipped := [*skipped_nodes(graph, ran)]:
        notes.append(
            f"No sample took the path through {skipped[0]}. Nodes that never ran, and were not examined: "
            f"{len(skipped):,}."
        )
    if any(node.has(QUANTISING) for node in nested(graph.nodes)):
        notes.append(
            "The fp32 run leaves quantisation out, but takes weights that are stored as codes as they are."
        )
    if rule := cast_taken(graph, profile):
        notes.append(describe_cast(rule))
    if graph.blind_note and cast_rule(graph, profile) == "all":
        notes.append(graph.blind_note)
    if not any(figures.narrow for figures in nodes.values()):
        notes.append("No node ran in a narrow format.")
    positions = {name: position for position, name in enumerate(nodes)}
    ranked = sorted(findings.values(), key=lambda finding: (_rank(finding), positions.get(finding.node, 0)))
    return Scan(
        graph.name,
        profile,
        tolerance,
        len(samples),
        errors,
        ranked,
        [*nodes.values()],
        [*dict.fromkeys(notes)],
        {node.name: node.op for node in foreign},
        metric,
        resized,
    )


def not_emulated(graph: Graph, profile: Profile) -> list[Node]:
    emulator = Emulator(profile)
    return [node for node in graph.nodes if node.is_custom or not emulator.supports(node, graph)]


def _has_nan(array: np.ndarray) -> bool:
    return is_float(array) and bool(np.isnan(plain(array)).any())


def _notes(sample: Sample, truth: Truth, seen: Survey, causes: list[Finding]) -> Iterator[str]:
    yield from (f"The input {name!r} holds NaN" for name, array in sample.feeds.items() if _has_nan(array))
    blamed = {finding.node for finding in causes if finding.harmful}
    for name, array in truth.outputs.items():
        if not array.size:
            yield f"The output {name!r} is empty in fp32"
        elif count := array.size - truth.judged[name]:
            yield (
                f"{count:,} of the {array.size:,} values of the output {name!r} are NaN, infinite or at "
                "float32's limit even in fp32, and have no error to measure"
            )
        if origin := seen.resized_at.get(name):
            yield f"The output {name!r} has another shape, which counts as NaN; shapes differ from {origin}"
        if (origin := seen.lost_at.get(name)) and blamed and blamed.isdisjoint(["", origin.name]):
            yield f"The NaN or inf in the output {name!r} first appears at {origin}"


def _nans_of_fp32(graph: Graph, sample: Sample, seen: Survey) -> Iterator[Finding]:
    """Where each NaN that the outputs hold even in fp32 comes from. The profile is not to blame."""
    given = {**graph.constants, **sample.feeds}
    for node in dict.fromkeys(seen.nan_at[name] for name in graph.outputs if name in seen.nan_at):
        source = next((name for name in node.inputs if name in given and _has_nan(given[name])), None)
        step = RESULT if source is None else f"input {source}"
        detail = f"{'gives' if source is None else 'holds'} NaN even in fp32, and it reaches the outputs"
        yield Finding(
            node.name, node.op, node.module, step, "nan", 0.0, detail, 0.0, 0.0, 0.0, 1, False, False, 0
        )


def _rank(finding: Finding) -> tuple[bool, int, bool, float]:
    """An output that is 100% wrong is as lost as a NaN; of two such causes, the earlier comes first."""
    if finding.harmful:
        return (
            False,
            finding.hidden,
            bool(finding.node) and finding.together > 1,
            -round(min(finding.effect, 1.0), 3),
        )
    return True, {"nan": 0, "overflow": 1}.get(finding.event, 2), finding.together > 1, -finding.effect
