"""Gathers the evidence that an explanation needs, and explains a dump."""

import time
from dataclasses import replace
from itertools import islice

import numpy as np

from fakelowp.backends.answers import Saved, as_recorded, is_answer
from fakelowp.backends.protocol import abilities_of
from fakelowp.checking.programs import Compiled
from fakelowp.checking.verdict import Result
from fakelowp.dumps import Dump, Trials
from fakelowp.errors import Error
from fakelowp.explaining import Explanation, Run, explain
from fakelowp.explaining.inputs import fresh_inputs, with_constants
from fakelowp.graph import Graph, Tensors
from fakelowp.graph.nodes import list_by_operator
from fakelowp.graph.precision import float_formats
from fakelowp.graph.rewrites import with_baselines
from fakelowp.profiles import Profile, load_builtin
from fakelowp.profiles.formats import FP32, FP64

QUICK_SECONDS = 2.0

_MOST_TRIALS = 200
_ELEMENTS_IN_ALL_TRIALS = 2**18
_SECONDS_FOR_TRIALS = 10.0


def explains_against(dump: Dump) -> bool:
    """Whether the outputs to explain are those of `against`, as when the emulator is held to a device."""
    ours = dump.backend.profile
    return not dump.against.profile and (dump.blames_against or ours is not None)


def base_profile(dump: Dump) -> Profile:
    """What the outputs were expected to follow. The settings of the side in question are never read."""
    other = dump.backend if explains_against(dump) else dump.against
    if other.profile and other.profile.format != FP64:
        return other.profile
    if dump.criterion.profile:
        return dump.criterion.profile
    format = min(float_formats(dump.graph), key=lambda each: each.mantissa_bits, default=FP32)
    if is_answer(dump.backend.name) and (claimed := as_recorded(dump.backend.name, {}).abilities.format):
        format = claimed
    named = {"fp16": "fp16-acc32", "bf16": "bf16", "fp32": "fp32", "fp64": "fp32"}
    return load_builtin(named.get(format.name, f"fp16-acc32,format={format}"))


def _recorded(dump: Dump) -> Tensors | None:
    outputs = dump.expected if explains_against(dump) else dump.actual
    return outputs and {name: outputs[name] for name in dump.graph.outputs}


def run_trials(finding: Result, dump: Dump) -> Trials | None:
    """Runs the side in question on more inputs. Those on which it fails are left out."""
    graph, feeds, recorded = dump.graph, dump.feeds, _recorded(dump)
    size = sum(
        array.size for array in (*feeds.values(), *graph.constants.values(), *(recorded or {}).values())
    )
    count = min(_MOST_TRIALS, _ELEMENTS_IN_ALL_TRIALS // max(size, 1))
    if not (recorded and count):
        return None
    backend = finding.against if explains_against(dump) else finding.backend
    if type(backend) is Saved:
        return None
    varied = replace(graph, constants={}) if abilities_of(backend).whole_graph else graph
    deadline = time.monotonic() + _SECONDS_FOR_TRIALS
    runs: list[Run] = []
    try:
        compiled_for = None
        for fresh, constants in islice(fresh_inputs(varied, feeds, base_profile(dump).format, seed=0), count):
            if constants is not compiled_for:
                program, compiled_for = Compiled(backend, with_constants(graph, constants)), constants
            outputs = program(feeds | fresh)
            if all(outputs[name].shape == array.shape for name, array in recorded.items()):
                runs.append(Run(fresh | constants, outputs))
            if time.monotonic() > deadline:
                break
    except Error:
        pass  # the dump is of the failure at hand, and the trials so far still count
    return Trials(*(_stacked(column) for column in zip(*runs, strict=True))) if runs else None


def _stacked(column: tuple[Tensors, ...]) -> Tensors:
    return {name: np.stack([tensors[name] for tensors in column]) for name in column[0]}


def graph_to_explain(dump: Dump) -> Graph:
    graph = with_baselines(dump.graph.bound_to(dump.feeds))
    if lacking := [node for node in graph.nodes if not node.is_built_in]:
        remedy = "; a custom operator needs its library, and a baseline" * any(
            each.is_custom for each in lacking
        )
        raise Error(f"the emulator cannot stand in for {list_by_operator(lacking)}{remedy}")
    return graph


def explain_dump(dump: Dump, seconds: float, thorough: bool = True) -> Explanation:
    recorded = _recorded(dump)
    if dump.actual is None or dump.expected is None or not recorded:
        raise Error(f"there are no outputs to explain, since the backend {dump.verdict}")
    runs = [Run(dump.feeds, recorded)]
    if dump.trials:
        inputs, outputs = dump.trials
        for index in range(min(len(next(iter(outputs.values()))), _MOST_TRIALS)):
            fresh, given = (
                {name: array[index, ...] for name, array in each.items()} for each in (inputs, outputs)
            )
            runs.append(Run(dump.feeds | fresh, given))
    found = explain(graph_to_explain(dump), runs, base_profile(dump), seconds, thorough)
    if dump.output_gradients and found.base in found.profiles.values():
        raise Error(f"the outputs are those of {found.base.name}, and gradients are not explained")
    return found
