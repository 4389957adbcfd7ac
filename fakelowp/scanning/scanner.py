"""Scans each sample, and merges what they show."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fakelowp.backends import Backend, load_backend
from fakelowp.backends.builtin import Emulator
from fakelowp.checking import require_support, with_fallback
from fakelowp.errors import Error
from fakelowp.float_flags import default_flags
from fakelowp.graph.coverage import list_by_operator
from fakelowp.graph.precision import why_nothing_is_narrow
from fakelowp.graph.rewrites import rewrite
from fakelowp.profiles import Profile, load_profile
from fakelowp.scanning.effects import find_causes
from fakelowp.scanning.findings import Finding, NodeFigures, Scan
from fakelowp.scanning.samples import Sample, load_samples
from fakelowp.scanning.stepping import Stepper
from fakelowp.scanning.survey import survey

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
) -> Scan:
    """Runs a model under a profile beside a run in fp32, and finds the causes of their difference.

    `feeds` is one sample of inputs, or a list of them. A finding is harmful if it puts the outputs'
    relative error past `tolerance`. Unsupported operators are an error unless `fallback` runs them.
    """
    loaded = load_profile(profile)
    second = None if fallback is None else load_backend(fallback)
    result = scan_samples(load_samples(model, feeds, init_net), loaded, tolerance, second)
    return replace(result, model=Path(model).name) if isinstance(model, str | os.PathLike) else result


def check_request(
    samples: Sequence[Sample], profile: Profile, tolerance: float, fallback: Backend | None
) -> None:
    if not (isinstance(tolerance, int | float) and 0 <= tolerance < float("inf")):
        raise Error(f"the tolerance must be a relative error of 0 or more, such as 0.02, not {tolerance!r}")
    for sample in samples:
        if reason := why_nothing_is_narrow(sample.graph):
            raise Error(reason)
        require_support(with_fallback(Emulator(profile), fallback), sample.graph.bound_to(sample.feeds))


def scan_samples(
    samples: Sequence[Sample], profile: Profile, tolerance: float, fallback: Backend | None
) -> Scan:
    check_request(samples, profile, tolerance, fallback)
    findings: dict[tuple[str, str], Finding] = {}
    nodes: dict[str, NodeFigures] = {}
    errors: dict[str, float] = {}
    notes: list[str] = []
    for index, sample in enumerate(samples):
        stepper = Stepper(rewrite(sample.graph.bound_to(sample.feeds), profile), profile, fallback)
        with np.errstate(all="ignore"):
            seen = survey(stepper, sample.feeds)
            causes = find_causes(stepper, sample.feeds, seen, tolerance, index)
        for finding in causes:
            key = finding.node, finding.event
            findings[key] = min(findings.get(key, finding), finding, key=_rank)
        for figures in seen.nodes:
            nodes[figures.name] = figures.merged(nodes.get(figures.name, figures))
        errors |= {name: max(error, errors.get(name, 0.0)) for name, error in seen.errors.items()}
        notes += seen.notes
    graph, emulator = samples[0].graph, Emulator(profile)
    if foreign := [node for node in graph.nodes if node.domain or not emulator.supports(node, graph)]:
        notes.append(
            f"These ran in their declared types, and were not examined: {list_by_operator(foreign)}."
        )
    if not any(figures.narrow for figures in nodes.values()):
        notes.append(
            "No node ran in a narrow format. A model with several float types keeps those it declares."
        )
    positions = {name: position for position, name in enumerate(nodes)}
    ranked = sorted(findings.values(), key=lambda finding: (_rank(finding), positions[finding.node]))
    return Scan(
        graph.name,
        profile,
        tolerance,
        len(samples),
        errors,
        ranked,
        [*nodes.values()],
        [*dict.fromkeys(notes)],
    )


def _rank(finding: Finding) -> tuple[bool, bool, bool, float]:
    """An output that is 100% wrong is as lost as a NaN; of two such causes, the earlier comes first."""
    if finding.harmful:
        return False, finding.hidden, False, -round(min(finding.effect, 1.0), 3)
    return True, finding.event != "overflow", finding.together > 1, -finding.effect
