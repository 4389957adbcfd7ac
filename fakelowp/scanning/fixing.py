"""Chooses the nodes to keep in fp32: first those that safety asks for, then few more for precision.

Every choice that it tries is built as a mixed model and emulated.
"""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from fakelowp.backends.builtin import Emulator
from fakelowp.backends.protocol import Backend
from fakelowp.checking import with_fallback
from fakelowp.errors import Error, Unsupported
from fakelowp.files import write_file
from fakelowp.float_flags import default_flags
from fakelowp.frontends import is_caffe2
from fakelowp.frontends.loading import Sample, load_samples
from fakelowp.frontends.onnx_upgrades import with_standard_norms
from fakelowp.graph import Graph, Node
from fakelowp.graph.export import save_model
from fakelowp.graph.nodes import list_by_operator
from fakelowp.graph.precision import float_formats
from fakelowp.printing import one_line
from fakelowp.profiles import Profile
from fakelowp.profiles.formats import BF16, FP16, FP64
from fakelowp.scanning.layers import all_graphs, first_alike, readers_of, without_numbers
from fakelowp.scanning.measures import ERROR, describe_error
from fakelowp.scanning.metrics import Loss
from fakelowp.scanning.mixing import Mixer
from fakelowp.scanning.result import NodeFigures
from fakelowp.scanning.scanner import TOLERANCE, Request, not_emulated
from fakelowp.scanning.stepping import PROGRESS
from fakelowp.scanning.survey import Survey, skipped_nodes, survey
from fakelowp.scanning.truth import Truth, nothing_judged
from fakelowp.scanning.writing import Changes, checked_model, describe_changes

HEADROOM = 16  # how many times larger a narrow node's values may be on other inputs
_MARGIN = 2  # and how many times larger the outputs' error
_PRUNING_TRIALS = 64  # a count, not a time, so that runs repeat
_REASONS = {
    "overflow": "for an overflow",
    "headroom": f"for values past 1/{HEADROOM} of the limit",
    "repeated": "for doing the same job in other layers",
    "untested": "for lying on a path that no sample took",
    "precision": "for precision",
}


@dataclass(frozen=True, repr=False)
class Fix:
    """If no set of nodes works, `model` is None and `error` is that with all of them in fp32."""

    request: Request
    choices: int  # how many nodes could have been narrow
    not_emulated: list[Node]
    error_before: float
    error: float  # the worst of all samples
    model: onnx.ModelProto | None = None
    reasons: dict[str, str] = field(default_factory=dict)  # why each kept node is kept
    modules: list[str] = field(default_factory=list)  # the torch submodules whose own code has kept nodes
    loose_nodes: list[str] = field(default_factory=list)  # the kept nodes that lie in no submodule
    minimal: bool = False  # whether all that were kept for precision were shown to be needed
    changes: Changes = field(default_factory=dict)
    held_out: int = 0  # how many samples, the last ones, had no part in the first choice
    held_out_error: float | None = None  # of that choice on those
    chose_again: bool = False  # with all samples, because those showed it to be unsafe

    @property
    def nodes(self) -> list[str]:
        return [*self.reasons]

    def _summary(self) -> Iterator[str]:
        metric = self.request.metric.name
        before, after, tolerance, aside = (
            describe_error(each or 0, metric)
            for each in (self.error_before, self.error, self.request.tolerance, self.held_out_error)
        )
        error = "the error" if metric == ERROR else f"the error in {metric}"
        under = f"under {self.request.profile} (tolerance {tolerance})"
        change = f"{error} from {before} to {after} {under}"
        if self.not_emulated:
            operators = list_by_operator(self.not_emulated)
            yield f"Not emulated, so the errors may be larger than those below: {operators}."
        if self.model is None:
            yield (
                f"No set of nodes fixes the model {under}: with all {self.choices:,} in fp32 {error} is "
                f"still {after}. Its inputs, outputs and quantised tensors keep their types, which may be "
                "too narrow."
            )
            return
        if self.reasons:
            count, reasons = len(self.reasons), Counter(self.reasons.values())
            yield f"Keeping {count:,} of {self.choices:,} nodes in fp32 takes {change}."
            yield "  Kept: " + ", ".join(
                f"{reasons[key]:,} {why}" for key, why in _REASONS.items() if reasons[key]
            )
        elif self.error_before > self.request.tolerance:
            cause = "Moving the model's own Casts" if self.changes["changed_casts"] else "Converting it"
            yield f"{cause} takes {change}, and no node that could be narrow needs fp32."
        else:
            yield f"No node needs fp32: {error} is {after} {under}."
        if patterns := Counter(map(without_numbers, self.modules)):
            example = {without_numbers(name): name for name in self.modules}
            names = (f"{each} ({count})" if count > 1 else example[each] for each, count in patterns.items())
            loose = f"; and {len(self.loose_nodes):,} nodes of the top module's own" * bool(self.loose_nodes)
            yield f"  In the modules: {', '.join(names)}{loose}"
        samples = f"the {self.held_out} samples" if self.held_out > 1 else "the sample"
        if self.chose_again:
            yield f"  A first choice was unsafe on {samples} kept aside ({aside} off), so all were used."
        elif self.held_out:
            yield f"  On {samples} kept aside, {error} is {aside}."
        yield from (f"  {line}" for line in describe_changes(self.changes))

    def __repr__(self) -> str:
        return "\n".join(map(one_line, self._summary()))

    def to_json(self) -> dict[str, Any]:
        same = "error_before error minimal reasons modules held_out held_out_error chose_again changes"
        return {
            "fixed": self.model is not None,
            "fp32_nodes": self.nodes,
            "nodes": self.choices,
            **{name: getattr(self, name) for name in same.split()},
            "not_emulated": {node.name: node.op for node in self.not_emulated},
            "profile": self.request.profile.name,
            "tolerance": self.request.tolerance,
            "metric": self.request.metric.name,
        }


@default_flags
def fix(
    model: Any,
    feeds: Any,
    profile: str | os.PathLike[str] | Profile = "fp16",
    *,
    tolerance: float = TOLERANCE,
    metric: str | Loss | None = None,
    output: str | os.PathLike[str] | None = None,
    fallback: str | Backend | None = None,
    init_net: Any = None,
) -> Fix:
    """Makes a mixed-precision model that is safe under a profile, with few nodes in fp32.

    The arguments are those of `scan`. `output` is an ONNX file to write; the names of the fp32 nodes go
    beside it. If no set of nodes works, the result's `model` is None and nothing is written.
    """
    request = Request.load(profile, tolerance, metric, fallback)
    standard = cache(with_standard_norms)
    samples = [Sample(standard(each.graph), each.feeds) for each in load_samples(model, feeds, init_net)]
    source = Path(model) if isinstance(model, str | os.PathLike) else model
    is_onnx = isinstance(source, Path | onnx.ModelProto) and not is_caffe2(model, init_net)
    for path in (Path(output), names_file(Path(output))) if output else ():
        if path.exists() and any(map(path.samefile, samples[0].graph.sources)):
            raise Error(f"{path} is one of the model's own files; choose another output")
    result = _fixed(samples, request, source if is_onnx else None)
    if output and result.model is not None:
        save_model(result.model, Path(output))
        write_file(names_file(Path(output)), "".join(one_line(name) + "\n" for name in result.nodes))
    return result


def names_file(output: Path) -> Path:
    return output.parent / f"{output.stem}.fp32.txt"


@np.errstate(all="ignore")
def _fixed(samples: Sequence[Sample], request: Request, source: Path | onnx.ModelProto | None) -> Fix:
    graph, profile, tolerance = samples[0].graph, request.profile, request.tolerance
    if profile.format not in (FP16, BF16):
        raise Error(f"fix writes fp16 or bf16 models, because ONNX's operators do not take {profile.format}")
    if float_formats(graph) == {FP64}:
        raise Error("fix does not convert float64, so nothing would be narrow; export the model in float32")
    request.check(samples)
    search, everything = _Search(samples, request), range(len(samples))
    mixer, truth, foreign = search.mixers[graph], search.truths[0], not_emulated(graph, profile)
    before = max(max(seen.errors.values()) for seen in search.surveys)
    if not before and not any(any(each.judged.values()) for each in search.truths):
        raise nothing_judged(truth)
    if foreign and not mixer.choices:
        raise Error("there is nothing to judge: no node that computes can be emulated")
    result, unsafe = Fix(request, len(mixer.choices), foreign, before, before), search.unsafe(everything)
    if mixer.is_mixed_already and before <= tolerance and not unsafe:
        mixed, result = mixer.graph, replace(result, minimal=True)
    else:
        used = everything[: len(samples) - (len(samples) + 1) // 3]
        choice = search.choose(used)
        if choice and (aside := everything[len(used) :]):
            error = search.error(choice.reasons, aside, choice.compact)
            again = error > tolerance or not unsafe.keys() <= choice.reasons.keys()
            result = replace(result, held_out=len(aside), held_out_error=error, chose_again=again)
            choice = search.choose(everything) if again else choice
        if not choice:
            return replace(result, error=search.error(search.nodes, everything))
        mixed = mixer.mix(choice.reasons, choice.compact)
        kept = [node for node in mixer.choices if node.name in choice.reasons]
        result = replace(
            result,
            error=search.error(choice.reasons, everything, choice.compact),
            reasons={node.name: choice.reasons[node.name] for node in kept},
            modules=[*dict.fromkeys(node.module for node in kept if node.module)],
            loose_nodes=[node.name for node in kept if not node.module],
            minimal=choice.minimal,
        )
    model, changes = checked_model(graph, mixed, {name: x.ndim for name, x in truth.outputs.items()}, source)
    return replace(result, model=model, changes=changes)


@dataclass(frozen=True)
class _Choice:
    reasons: dict[str, str]
    minimal: bool
    compact: bool


class _Search:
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

    def choose(self, samples: Sequence[int]) -> _Choice | None:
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
        return _Choice(reasons, minimal, shrinks and self.error(reasons, samples, compact=True) <= goal)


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
