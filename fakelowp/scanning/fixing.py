"""`fix`: makes a mixed-precision model, tests it on samples kept aside, and reports on it."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from fakelowp.backends.protocol import Backend
from fakelowp.errors import Error
from fakelowp.files import write_file
from fakelowp.float_flags import default_flags
from fakelowp.frontends import is_caffe2
from fakelowp.frontends.loading import Sample, load_samples
from fakelowp.frontends.onnx_upgrades import with_standard_norms
from fakelowp.graph import Node
from fakelowp.graph.export import save_model
from fakelowp.graph.nodes import list_by_operator
from fakelowp.graph.precision import float_formats
from fakelowp.printing import one_line
from fakelowp.profiles import Profile
from fakelowp.profiles.formats import BF16, FP16, FP64
from fakelowp.scanning.choosing import HEADROOM, NodeChooser
from fakelowp.scanning.layers import without_numbers
from fakelowp.scanning.measures import ERROR, describe_error
from fakelowp.scanning.metrics import Loss
from fakelowp.scanning.scanner import TOLERANCE, Request, not_emulated
from fakelowp.scanning.truth import nothing_judged
from fakelowp.scanning.writing import Changes, checked_model, describe_changes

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
    chooser, everything = NodeChooser(samples, request), range(len(samples))
    mixer, truth, foreign = chooser.mixers[graph], chooser.truths[0], not_emulated(graph, profile)
    before = max(max(seen.errors.values()) for seen in chooser.surveys)
    if not before and not any(any(each.judged.values()) for each in chooser.truths):
        raise nothing_judged(truth)
    if foreign and not mixer.choices:
        raise Error("there is nothing to judge: no node that computes can be emulated")
    result, unsafe = Fix(request, len(mixer.choices), foreign, before, before), chooser.unsafe(everything)
    if mixer.is_mixed_already and before <= tolerance and not unsafe:
        mixed, result = mixer.graph, replace(result, minimal=True)
    else:
        used = everything[: len(samples) - (len(samples) + 1) // 3]
        choice = chooser.choose(used)
        if choice and (aside := everything[len(used) :]):
            error = chooser.error(choice.reasons, aside, choice.compact)
            again = error > tolerance or not unsafe.keys() <= choice.reasons.keys()
            result = replace(result, held_out=len(aside), held_out_error=error, chose_again=again)
            choice = chooser.choose(everything) if again else choice
        if not choice:
            return replace(result, error=chooser.error(chooser.nodes, everything))
        mixed = mixer.mix(choice.reasons, choice.compact)
        kept = [node for node in mixer.choices if node.name in choice.reasons]
        result = replace(
            result,
            error=chooser.error(choice.reasons, everything, choice.compact),
            reasons={node.name: choice.reasons[node.name] for node in kept},
            modules=[*dict.fromkeys(node.module for node in kept if node.module)],
            loose_nodes=[node.name for node in kept if not node.module],
            minimal=choice.minimal,
        )
    model, changes = checked_model(graph, mixed, {name: x.ndim for name, x in truth.outputs.items()}, source)
    return replace(result, model=model, changes=changes)
