"""Searches for few nodes to keep in fp32. Every set that it tries is written out and emulated."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fakelowp.backends.builtin import Emulator
from fakelowp.backends.protocol import Backend
from fakelowp.checking import with_fallback
from fakelowp.errors import Error, Unsupported
from fakelowp.frontends.loading import Sample
from fakelowp.graph import Graph, Node
from fakelowp.graph.precision import float_formats
from fakelowp.profiles import Profile
from fakelowp.profiles.formats import BF16, FP16, FP64
from fakelowp.scanning.mixing import Mixer
from fakelowp.scanning.result import Finding, Scan
from fakelowp.scanning.scanner import check_request, not_emulated, scan_samples
from fakelowp.scanning.stepping import Stepper
from fakelowp.scanning.truth import Truth, nothing_judged

# Trials spent on dropping nodes from a set that works. A count, not a time, so that runs repeat.
MAX_PRUNING_TRIALS = 64
_SMALL_SET = 16


@dataclass(frozen=True)
class Fix:
    """If no set of nodes works, `graph` is None and `error` is that with all of them in fp32."""

    graph: Graph | None
    kept: list[Node]
    choices: int  # how many nodes could have been narrow
    error_before: float
    error: float
    minimal: bool  # whether every kept node was shown to be needed
    ranks: dict[str, int]  # of the outputs
    not_emulated: list[Node]

    def to_json(self) -> dict[str, Any]:
        return {
            "fixed": self.graph is not None,
            "fp32_nodes": [node.name for node in self.kept],
            "nodes": self.choices,
            "error_before": self.error_before,
            "error": self.error,
            "minimal": self.minimal,
            "not_emulated": {node.name: node.op for node in self.not_emulated},
        }


def fix(samples: Sequence[Sample], profile: Profile, tolerance: float, fallback: Backend | None) -> Fix:
    if profile.format not in (FP16, BF16):
        raise Error(f"fix writes fp16 or bf16 models, because ONNX's operators do not take {profile.format}")
    if any(sample.graph is not samples[0].graph for sample in samples):
        raise Error("fix needs one graph for all samples, so give them the same inputs and shapes")
    if float_formats(samples[0].graph) == {FP64}:
        raise Error("fix does not convert float64, so nothing would be narrow; export the model in float32")
    check_request(samples, profile, tolerance, fallback)
    search = _Search(samples, profile, tolerance, fallback)
    choices, ranks = (
        search.mixer.choices,
        {name: array.ndim for name, array in search.truths[0].outputs.items()},
    )
    if not any(any(truth.judged.values()) for truth in search.truths) and not search.error([]):
        raise nothing_judged(search.truths[0])
    foreign = not_emulated(samples[0].graph, profile)
    if foreign and not choices:
        raise Error("there is nothing to judge: no node that computes can be emulated")
    before = search.error_of(search.mixer.graph) if search.mixer.is_mixed_already else search.error([])
    if search.mixer.is_mixed_already and before <= tolerance:
        return Fix(search.mixer.graph, [], len(choices), before, before, True, ranks, foreign)
    kept: list[Node] | None = []
    if not search.works([]):
        kept = search.grow(scan_samples(samples, replace(profile, rewrites=()), tolerance, fallback))
    if kept is None:
        return Fix(None, [], len(choices), before, search.error(choices), False, ranks, foreign)
    kept, minimal = search.prune(kept)
    in_order = [node for node in choices if node in kept]
    return Fix(
        search.mixer.mix(kept), in_order, len(choices), before, search.error(kept), minimal, ranks, foreign
    )


class _Search:
    def __init__(
        self, samples: Sequence[Sample], profile: Profile, tolerance: float, fallback: Backend | None
    ) -> None:
        graph = samples[0].graph
        self._feeds, self._tolerance, self._format = (
            [sample.feeds for sample in samples],
            tolerance,
            profile.format,
        )
        untyped = any(type.dtype is None for type in graph.inputs.values())
        self.mixer = Mixer(graph.bound_to(self._feeds[0]) if untyped else graph, profile.arithmetic())
        self._backend = with_fallback(Emulator(profile), fallback)
        with np.errstate(all="ignore"):
            self.truths = [
                Truth(Stepper(graph.bound_to(feeds), profile, fallback), feeds) for feeds in self._feeds
            ]
        self._errors: dict[frozenset[Node], float] = {}
        self._groups: list[list[Node]] = []
        self._ruinous: set[Node] = set()
        self._readers = defaultdict(list)
        for node in graph.nodes:
            for name in node.inputs:
                self._readers[name].append(node)

    @property
    def trials(self) -> int:
        return len(self._errors)

    def error(self, kept: Iterable[Node]) -> float:
        key = frozenset(kept)
        if key not in self._errors:
            self._errors[key] = self.error_of(self.mixer.mix(key))
        return self._errors[key]

    def error_of(self, graph: Graph) -> float:
        program = self._backend.compile(graph)
        try:
            pairs = zip(map(program, self._feeds), self.truths, strict=True)
            with np.errstate(all="ignore"):
                return max(max(truth.errors(got).values()) for got, truth in pairs)
        except Unsupported:
            raise
        except Error:  # as when a NaN has become an index
            return math.inf

    def works(self, kept: Iterable[Node]) -> bool:
        return self.error(kept) <= self._tolerance

    def _next_nodes(self, node: Node) -> Iterator[Node]:
        """The nodes that compute on this one's outputs, looking through moves."""
        seen, stack = {node}, [node]
        while stack:
            for reader in [
                each for name in filter(None, stack.pop().outputs) for each in self._readers[name]
            ]:
                if reader not in seen:
                    seen.add(reader)
                    if reader in self.mixer.carriers:
                        stack.append(reader)
                    else:
                        yield reader

    def _group(self, finding: Finding, scan: Scan) -> list[Node]:
        """The node, and those after it until the values fit the format again."""
        spans = {figures.name: figures.span for figures in scan.nodes}
        floor = self._format.smallest_normal if finding.event == "underflow" else 0
        group = {node: None for node in self.mixer.graph.nodes if node.name == finding.node}
        stack = list(group)
        while stack:
            node = stack.pop()
            span = spans.get(node.name)
            # Most tensors hold a few tiny values, so those are followed only a short way.
            if span and not (
                floor <= (span.smallest if len(group) < 4 else span.largest)
                and span.largest <= self._format.largest
            ):
                added = [each for each in self._next_nodes(node) if each not in group]
                group |= dict.fromkeys(added)
                stack += added
        choices = set(self.mixer.choices)
        return [node for node in group if node in choices]

    def grow(self, scan: Scan) -> list[Node] | None:
        """A set that works, with the nodes that are likeliest to be needed first."""
        self._groups = [self._group(finding, scan) for finding in scan.harmful]
        self._ruinous = {
            node
            for finding, group in zip(scan.harmful, self._groups, strict=True)
            if finding.event == "overflow" and finding.effect > 4 * self._tolerance
            for node in group
        }
        kept = dict.fromkeys(node for group in self._groups for node in group)
        own = {figures.name: figures.own_error for figures in scan.nodes}
        harmless = {finding.node for finding in scan.harmless if finding.together == 1}
        # A sum that cancels needs its terms wide, and the node after it is as likely to matter.
        near = {each for node in kept for each in self._next_nodes(node)}
        near |= {node for node in self.mixer.choices if not kept.keys().isdisjoint(self._next_nodes(node))}
        near = near if len(near) <= 8 else set()
        others = sorted(
            (node for node in self.mixer.choices if node not in kept),
            key=lambda node: (node not in near, node.name in harmless, -own.get(node.name, 0.0)),
        )
        count = 0
        while not self.works([*kept, *others[:count]]):
            if count >= len(others):
                return None
            count = 2 * count or max(len(others) // 64, 1)
        return [*kept, *others[:count]]

    def prune(self, kept: list[Node]) -> tuple[list[Node], bool]:
        """Drops ever smaller runs of nodes that no cause asked for, then whole causes, then single nodes."""
        budget = self.trials + MAX_PRUNING_TRIALS

        def drop(parts: Iterable[Sequence[Node]]) -> None:
            nonlocal kept
            for part in parts:
                fewer = [node for node in kept if node not in part]
                if self.trials < budget and len(fewer) < len(kept) and self.works(fewer):
                    kept = fewer

        caused = {node for group in self._groups for node in group}
        extras = [node for node in reversed(kept) if node not in caused]
        size = len(extras) // 2
        while size > 1:
            drop([extras[start : start + size] for start in range(0, len(extras), size)])
            extras, size = [node for node in extras if node in kept], size // 2
        # In a large set, trials are not spent on nodes that handle a ruinous overflow: few can go.
        spared = self._ruinous if len(kept) > _SMALL_SET else set()
        drop(group for group in reversed(self._groups) if spared.isdisjoint(group))
        while True:
            before = len(kept)
            drop([[node] for node in reversed(kept) if node not in spared])
            if len(kept) == before:
                return kept, all(frozenset(kept) - {node} in self._errors for node in kept)
