"""Random profiles, hidden behind plain functions, and whether a probe's answer behaves like them."""

import random

import numpy as np

import fakelowp
from fakelowp.backends import load_backend
from fakelowp.graph.model import single_node
from fakelowp.probing.evidence import differing
from fakelowp.probing.moves import FAMILIES, SITES
from fakelowp.profiles import load_builtin, load_profile
from fakelowp.strategies import case_at

FORMATS = ("fp16", "fp16", "bf16", "tf32", "fp32", "e4m3", "e5m2")
RARE_FORMATS = ("e4m3fnuz", "e5m2fnuz", "e3m2", "e2m3", "e2m1", "e6m9")
TENSOR_CORES = [
    f"{name},format={format},accumulator={core.accumulator}"
    for name in ("v100", "a100", "ada", "h100", "b200")
    for core in load_builtin(name).tensor_cores
    for format in core.formats
    if str(format) in FORMATS
]


def random_profile(seed, index):
    """Every fourth one also has rarer formats, and knobs for single sites."""
    rng, exotic = random.Random(f"{seed} {index}"), index % 4 == 3
    format = rng.choice(FORMATS + RARE_FORMATS * exotic)
    knobs = {
        "format": format,
        "accumulator": rng.choice([format, "fp32", rng.choice(FORMATS + ("fp64", "e8m15") * exotic)]),
        **{
            name: rng.choice(values if exotic or name == "rounding" else values[:2])
            for name, values in FAMILIES.items()
        },
        "fma": rng.choice(["true", "false"]),
    }
    knobs |= rng.choice(
        [{}, {"block": rng.randint(1, 256)}, {"block": 2 ** rng.randint(0, 8)}, {"split": rng.randint(2, 16)}]
    )
    lanes = rng.choice([rng.randint(2, 32), 2 ** rng.randint(1, 5)])
    laned = {"lanes": lanes, "lane_fold": rng.choice(["neighbours", "halves", "sequential"])}
    knobs |= rng.choice([{}, {}, laned, laned, {"order": "pairwise"}])
    for family, values in FAMILIES.items() if exotic else ():
        knobs[rng.choice(SITES[family])] = rng.choice(values)
    return ",".join(["fp16", *(f"{name}={value}" for name, value in knobs.items())])


def as_function(profile, rounded, engine="reference"):
    """Gives MatMul's results if `rounded`, and else its accumulators."""
    if not rounded:
        chosen = f"{engine}:{profile}" if isinstance(profile, str) else profile
        return lambda a, b: fakelowp.matmul(a, b, profile=chosen)
    backend = load_backend(f"{engine}:{profile}" if isinstance(profile, str) else profile)
    return lambda a, b: backend.compile(single_node("MatMul", {"a": a, "b": b}))({"a": a, "b": b})["y"]


def missed_regimes(hidden, found, rounded, seed=0, cases=36):
    """The regimes of the sweep's MatMul cases in which the two profiles differ."""
    first, second = as_function(hidden, rounded, "emulator"), as_function(found, rounded)
    missed = set()
    for index in range(cases):
        case = case_at("MatMul", seed, index, format=load_profile(hidden).format, dtype="fp32")
        a, b = (case.tensors[name] for name in case.graph.nodes[0].inputs)
        if differing(np.asarray(first(a, b)), np.asarray(second(a, b))).any():
            missed.add(case.regime)
    return missed
