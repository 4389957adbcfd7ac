"""The pieces of work that go to workers. Each depends on its own fields alone, and touches no file."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fakelowp.checking import Result, Verdict, examine, localise, make_dump
from fakelowp.checking.replaying import reproduced
from fakelowp.comparison.report import ULP_BINS
from fakelowp.dumps import Dump
from fakelowp.errors import Error
from fakelowp.strategies import Case
from fakelowp.strategies.shrinking import complexity
from fakelowp.strategies.sizes import size_class
from fakelowp.sweeps.builds import changes, shared_code
from fakelowp.sweeps.diagnosis import culprit_of, settings_of, shrunk, signs_of
from fakelowp.sweeps.drawing import Examples
from fakelowp.sweeps.pairs import Bench, Pair, load_bench
from fakelowp.sweeps.records import FIXED, FLAKY, NEW, STILL_FAILING, UNSUPPORTED, Cause, Example, Tally
from fakelowp.sweeps.symptoms import released_symptom, symptom
from fakelowp.sweeps.triage import joined

_RERUNS = 3
_RERUNS_IF_FLAKY = 20


class Sighting(NamedTuple):
    cause: Cause
    dump: Dump | None = None  # None: the cause keeps the dump that it has


class Outcome(NamedTuple):
    sightings: list[Sighting]
    tally: Tally = Tally()


@dataclass(frozen=True)
class Setup:
    """What a worker must have in place."""

    pair: Pair
    libraries: tuple[Path, ...]
    code: tuple[tuple[str, str], ...]


@lru_cache(maxsize=256)
def _prepare(setup: Setup) -> Bench:
    if differing := changes(dict(setup.code), dict(shared_code(setup.libraries))):
        raise Error(f"a worker has another build of {' and '.join(differing)} than the sweep has")
    if setup.libraries:
        from fakelowp import library

        for path in setup.libraries:
            library.load(path)
    return load_bench(setup.pair)


@dataclass(frozen=True)
class ExampleSearch:
    """A shard: runs some examples, and keeps the smallest failure of each kind as it happened."""

    setup: Setup
    name: str
    pair: str
    operator: str
    night: int
    seed: int
    indices: range
    seconds: float

    def __str__(self) -> str:
        return self.name

    def __call__(self) -> Outcome:
        examples = Examples(_prepare(self.setup), self.operator)
        deadline, tally = time.monotonic() + self.seconds, Tally()
        leads: dict[tuple[str, str], tuple[Cause, Result]] = {}
        for index in self.indices:
            case = examples.draw(self.seed, index)
            finding = examples.examine(case)
            tally += tally_of(finding, case.tensors.values(), case.regime)
            if finding and finding.failed:
                lead = self._lead(case, index, finding)
                key = lead.culprit, lead.signs[0]
                best, kept = leads.get(key, (replace(lead, found_in={}), finding))
                best = joined(best, lead)
                leads[key] = best, finding if best.example == lead.example else kept
            if time.monotonic() > deadline:
                break
        return Outcome(
            [
                Sighting(lead, make_dump(finding, self.seed, explain=False))
                for lead, finding in leads.values()
            ],
            tally,
        )

    def _lead(self, case: Case, index: int, finding: Result) -> Cause:
        example = Example(*complexity(case), self.operator, index, self.seed, finding.headline)
        local = localise(finding) if len(finding.graph.nodes) > 1 else finding
        culprit = culprit_of(local) if len(local.graph.nodes) == 1 else self.operator
        return Cause(
            self.pair,
            culprit,
            str(finding.verdict),
            [symptom(local)],
            example,
            {self.operator: 1},
            self.night,
        )


def tally_of(finding: Result | None, tensors: Iterable[np.ndarray], regime: str) -> Tally:
    if finding is None:
        return Tally({UNSUPPORTED: 1}, refusal="the operator declined every case that was drawn")
    verdicts, comparison = {str(finding.verdict): 1}, finding.comparison
    if comparison is None:
        return Tally(verdicts, refusal=finding.headline if finding.verdict == Verdict.UNSUPPORTED else "")
    tally = Tally(verdicts, {regime: 1}, {size_class([array.shape for array in tensors]): 1})
    if finding.ok and not comparison.size:
        return tally
    if comparison.criterion.kind == "exact" and not finding.failed:
        return replace(tally, errors={ULP_BINS[0]: 1})  # the figures would cost more than the example did
    bins = [name for name, count in comparison.ulp_histogram.items() if count]
    worst = ULP_BINS[-1] if comparison.max_ulp == math.inf else (bins or ULP_BINS[:1])[-1]
    return replace(
        tally,
        errors={worst: 1},
        max_ulp=float(comparison.max_ulp),
        max_abs=comparison.max_abs,
        max_rel=comparison.max_rel,
    )


@dataclass(frozen=True)
class Diagnose:
    """Shrinks and explains a cause's example, if it fails reliably."""

    setup: Setup
    name: str
    cause: Cause

    def __str__(self) -> str:
        return f"the shrinking of example {self.cause.example.index} of {self.cause.example.operator}"

    def __call__(self) -> Outcome:
        cause, example = self.cause, self.cause.example
        examples = Examples(_prepare(self.setup), example.operator)
        case = examples.draw(example.seed, example.index)
        findings = [examples.examine(case) for _ in range(_reruns(cause))]
        failures = [finding for finding in findings if finding and finding.failed]
        if len(failures) < len(findings):
            return _with_status(cause, FLAKY if cause.status == NEW else _status(findings))
        case, finding = shrunk(examples, case, failures[0])
        dump = make_dump(finding, example.seed)
        nodes, elements = complexity(case)
        is_replay = cause.status != NEW  # its signs are an earlier night's
        found = replace(
            cause,
            culprit=culprit_of(finding),
            verdict=str(finding.verdict),
            signs=signs_of(
                examples, case, finding, dump, [symptom(failures[0])] if is_replay else cause.signs
            ),
            example=replace(example, nodes=nodes, elements=elements, headline=finding.headline),
            symptom=symptom(failures[0]),
            shrunk=True,
            explanation=dump.explanation,
        )
        return Outcome([Sighting(found, dump)])


@dataclass(frozen=True)
class Replay:
    """Runs an earlier night's failure on tonight's backends. If it fails in another way, the cause is new."""

    setup: Setup
    name: str
    cause: Cause
    dump: Dump | None  # without it, the example is drawn again
    night: int

    def __str__(self) -> str:
        example = self.cause.example
        return f"the replay of {self.cause.dump or f'example {example.index} of {example.operator}'}"

    def __call__(self) -> Outcome:
        if not self.dump:
            sightings = Diagnose(self.setup, self.name, self.cause)().sightings
            return Outcome([Sighting(self._dated(cause), dump) for cause, dump in sightings])
        bench, dump, cause = _prepare(self.setup), self.dump, self.cause
        findings = [
            examine(
                dump.graph, dump.feeds, bench.backend, bench.against, bench.criterion, dump.output_gradients
            )
            for _ in range(_reruns(cause))
        ]
        status, failures = _status(findings), [finding for finding in findings if finding.failed]
        if not failures or any(
            finding.comparison is not None and reproduced(finding, dump) for finding in failures
        ):
            return _with_status(cause, status)
        finding = next((each for each in failures if symptom(each) not in cause.signs), None)
        if not finding:
            return _with_status(cause, status)
        dump = make_dump(finding, cause.example.seed)
        found = replace(
            cause,
            verdict=str(finding.verdict),
            signs=settings_of(dump) or [symptom(finding)],
            symptom=symptom(finding),
            example=replace(cause.example, headline=finding.headline),
            status=status or cause.status,
            explanation=dump.explanation,
        )
        return Outcome([Sighting(self._dated(found), dump)])

    def _dated(self, found: Cause) -> Cause:
        """Makes it new if it has no sign in common with the earlier failure."""
        if set(self.cause.signs) & {*found.signs, released_symptom(found.verdict, found.example.headline)}:
            return found
        return replace(found, first_night=self.night, status=FLAKY if found.status == FLAKY else NEW)


def _status(findings: Sequence[Result | None]) -> str | None:
    """None if the runs of an old failure show nothing, as when the backend now declines it."""
    failed = [bool(finding and finding.failed) for finding in findings]
    if any(failed):
        return STILL_FAILING if all(failed) else FLAKY
    return FIXED if all(finding and localise(finding).ok for finding in findings) else None


def _with_status(cause: Cause, status: str | None) -> Outcome:
    return Outcome([Sighting(replace(cause, status=status))] if status else [])


def _reruns(cause: Cause) -> int:
    if cause.verdict == Verdict.HANG:  # each may take the whole time-out
        return 1
    return _RERUNS_IF_FLAKY if cause.status == FLAKY else _RERUNS
