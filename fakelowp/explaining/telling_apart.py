"""Looks for a case on which rival explanations give different outputs."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from fakelowp import strategies
from fakelowp.comparison.tensor import as_float64
from fakelowp.explaining.evidence import Runner
from fakelowp.explaining.inputs import fresh_inputs, with_constants
from fakelowp.files import write_file
from fakelowp.frontends.tensor_files import write_tensors
from fakelowp.graph import Graph, Tensors
from fakelowp.profiles import Profile
from fakelowp.profiles.formats import format_of

_INPUTS_FOR_THE_SAME_GRAPH = 64
_CASES_OF_OTHER_SIZES = 200


@dataclass(frozen=True, eq=False)
class Distinction:
    """A case, and for each output that it can have, the matches that predict it."""

    graph: Graph
    feeds: Tensors
    outcomes: list[tuple[list[str], Tensors]]

    def write(self, folder: Path) -> dict[str, list[str]]:
        """Writes model.onnx, inputs.npz and the outcomes. Gives the matches for each outcome's file."""
        write_file(folder / "model.onnx", self.graph.to_onnx().SerializeToString())
        write_tensors(folder / "inputs.npz", self.feeds)
        files = {}
        for number, (matches, outputs) in enumerate(self.outcomes, 1):
            write_tensors(folder / f"outcome-{number}.npz", outputs)
            files[f"outcome-{number}.npz"] = matches
        return files


def tell_apart(
    graph: Graph, feeds: Tensors, rivals: Mapping[str, Profile], base: Profile, seconds: float
) -> Distinction | None:
    """The case that splits the rivals into the most groups; None if they agreed on every case."""
    deadline = time.process_time() + seconds
    best = None
    for candidate, inputs in _cases(graph, feeds, base):
        runner = Runner(candidate, inputs, base)
        outcomes: dict[bytes, tuple[list[str], Tensors]] = {}
        for name, profile in rivals.items():
            outputs = runner.program(profile)(inputs)
            if outputs is None:
                break
            outcomes.setdefault(_fingerprint(outputs), ([], outputs))[0].append(name)
        else:
            if len(outcomes) > (len(best.outcomes) if best else 1):
                best = Distinction(candidate, inputs, list(outcomes.values()))
        if len(outcomes) == len(rivals) or time.process_time() > deadline:
            break
    return best


def _fingerprint(outputs: Tensors) -> bytes:
    values = (as_float64(array) for array in outputs.values())
    return b"".join(np.where(np.isnan(each), np.nan, each).tobytes() for each in values)


def _cases(graph: Graph, feeds: Tensors, base: Profile) -> Iterator[tuple[Graph, Tensors]]:
    """A shrunk graph may be too small to show a difference, such as one of block size; then others follow."""
    for fresh, constants in islice(
        fresh_inputs(graph, feeds, base.format, seed=1), _INPUTS_FOR_THE_SAME_GRAPH
    ):
        yield with_constants(graph, constants), feeds | fresh
    operators = sorted({node.full_op for node in graph.nodes}.intersection(strategies.operators()))
    dtype = next((array.dtype for array in feeds.values() if format_of(array.dtype)), np.float32)
    for index in range(_CASES_OF_OTHER_SIZES if operators else 0):
        case = strategies.case_at(
            operators[index % len(operators)], 0, index, format=base.format, dtype=dtype
        )
        yield case.graph, case.feeds
