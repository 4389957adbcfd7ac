"""Chooses the nodes to keep in fp32: first those that safety asks for, then few more for precision.

Every choice that it tries is built as a mixed model and emulated.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from fakelowp.backends.builtin import Emulator
from fakelowp.checking import with_fallback
from fakelowp.errors import Error, Unsupported
from fakelowp.frontends.loading import Sample
from fakelowp.graph import Graph
from fakelowp.scanning.layers import all_graphs, first_alike, readers_of
from fakelowp.scanning.mixing import Mixer
from fakelowp.scanning.result import NodeFigures
from fakelowp.scanning.scanner import Request
from fakelowp.scanning.stepping import PROGRESS
from fakelowp.scanning.survey import Survey, skipped_nodes, survey
from fakelowp.scanning.truth import Truth

HEADROOM = 16  # how many times larger a narrow node's values may be on other inputs
_MARGIN = 2  # and how many times larger the outputs' error
_PRUNING_TRIALS = 64  # a count, not a time, so that runs repeat


@dataclass(frozen=True)
class Choice:
    reasons: dict[str, str]
    minimal: bool
    compact: bool


class NodeChooser:
    """Nodes go by name, since a torch module has a graph for each shape. Samples go by index."""

    def __init__(self, samples: Sequence[Sample], request: Request) -> None:
        self._samples, self._request, profile = samples, request, request.profile
        self.mixers, self.truths, self.surveys = dict[Graph, Mixer](), list[Truth](), list[Survey]()
        for index, each in enumerate(samples):
            stepper, truth = replace(request, profile=replace(profile, rewrites=())).begin(samples, index)
            self.truths.append(truth)
            self.surveys.append(survey(stepper, each.feeds, truth))
            if each.graph not in self.mixers:
                untyped = any(type.dtype is None for type in each.graph.inputs.values())
                graph = each.graph.bound_to(each.feeds) if untyped else each.graph
                self.mixers[each.graph] = Mixer(graph, profile.arithmetic(), stepper.dtypes)
        first, *others = self.mixers.values()
        self.nodes = {node.name: node for node in first.choices}
        if any([node.name for node in other.choices] != [*self.nodes] for other in others):
            raise Error("fix needs one graph for all samples, so give them the same inputs and shapes")
        self._readers = {
            node: nodes for each in all_graphs(first.graph) for node, nodes in readers_of(each).items()
        }
        self._alike = first_alike(first.graph, by_weights=True)
        skipped = skipped_nodes(first.graph, set[str]().union(*(each.ran for each in self.surveys)))
        self._untested = {node.name: "untested" for node in skipped if node.name in self.nodes}
        self._errors: dict[tuple[frozenset[str], bool], dict[int, float]] = {}

    def error(self, kept: Collection[str], samples: Sequence[int], compact: bool = False) -> float:
        errors, programs = self._errors.setdefault((frozenset(kept), compact), {}), {}
        backend = with_fallback(Emulator(self._request.profile), self._request.fallback)
        for index in (each for each in samples if each not in errors):
            PROGRESS.info("trial %d, of %d nodes in fp32, sample %d", len(self._errors), len(kept), index + 1)
            graph, feeds = self._samples[index].graph, self._samples[index].feeds
            if graph not in programs:
                programs = {graph: backend.compile(self.mixers[graph].mix(set(kept), compact))}
            try:
                errors[index] = max(self.truths[index].errors(programs[graph](feeds)).values())
            except Unsupported:
                raise
            except Error:  # as when a NaN has become an index
                errors[index] = math.inf
        return max(errors[index] for index in samples)

    def _figures(self, samples: Sequence[int]) -> dict[str, NodeFigures]:
        figures: dict[str, NodeFigures] = {}
        for each in (each for index in samples for each in self.surveys[index].nodes.values()):
            figures[each.name] = each.merged(figures.get(each.name, each))
        return {name: figures[name] for name in self.nodes if name in figures}

    def _after(self, names: Iterable[str]) -> set[str]:
        return {each.name for name in names for each in self._readers[self.nodes[name]]} & self.nodes.keys()

    def unsafe(self, samples: Sequence[int]) -> dict[str, str]:
        """The nodes that stay wide whatever the error, each with its reason."""
        limit, reasons = self._request.profile.format.largest, dict[str, str]()
        for name, each in self._figures(samples).items():
            if each.peak * HEADROOM > limit:
                reasons.setdefault(name, "overflow" if each.peak > limit else "headroom")
            if name in reasons and each.span and each.span.largest > limit:
                reasons |= dict.fromkeys(self._after([name]), "overflow")
        jobs = {self._alike[name] for name in reasons}
        return {name: reasons.get(name, "repeated") for name in self.nodes if self._alike[name] in jobs}

    def _likeliest(self, samples: Sequence[int], safe: Collection[str]) -> list[list[str]]:
        """The other nodes by job: first where an event was seen, then next to one, then by own error."""
        suspects = (each for index in samples for each in self.surveys[index].suspects.values())
        eventful = {each.node.name for each in suspects if each.event and not each.event.minor}
        eventful &= self.nodes.keys() - safe
        # A sum that cancels needs its terms wide, and what is saved from underflow needs wide readers.
        near = self._after(eventful) | {name for name in self.nodes if self._after([name]) & eventful}
        own = {name: each.own_error for name, each in self._figures(samples).items()}
        jobs = defaultdict(list)
        for name in sorted(self.nodes, key=lambda x: (x not in eventful, x not in near, -own.get(x, 0))):
            if name not in safe:
                jobs[self._alike[name]].append(name)
        return [*jobs.values()]

    def choose(self, samples: Sequence[int]) -> Choice | None:
        safe, tolerance = self._untested | self.unsafe(samples), self._request.tolerance
        goal, jobs, minimal = tolerance / _MARGIN, list[list[str]](), True

        def kept(jobs: Iterable[list[str]]) -> dict[str, str]:
            return safe | {name: "precision" for job in jobs for name in job}

        def works(jobs: Iterable[list[str]]) -> bool:
            return self.error(kept(jobs), samples) <= goal

        if not works([]):
            likeliest = self._likeliest(samples, safe)
            goal = goal if works(likeliest) else tolerance  # narrow inputs or outputs may allow no margin
            counts = (0, *(2**power for power in range(len(likeliest).bit_length() + 1)))
            if (count := next((each for each in counts if works(likeliest[:each])), None)) is None:
                return None
            jobs, minimal = _pruned(likeliest[:count], works)
        reasons = kept(jobs)
        shrinks = self.mixers[self._samples[0].graph].can_be_compact(reasons)
        return Choice(reasons, minimal, shrinks and self.error(reasons, samples, compact=True) <= goal)


def _pruned(jobs: list[list[str]], works: Callable[[list[list[str]]], bool]) -> tuple[list[list[str]], bool]:
    """Drops ever shorter runs, the last first. Also says whether each one left was shown to be needed."""
    size, trials = max(len(jobs) // 4, 1), _PRUNING_TRIALS
    while True:
        before = len(jobs)
        for start in reversed(range(0, before, size)):
            if (trials := trials - 1) < 0:
                return jobs, False
            if works(fewer := jobs[:start] + jobs[start + size :]):
                jobs = fewer
        if size == 1 and len(jobs) == before:
            return jobs, True
        size = max(size // 2, 1)
