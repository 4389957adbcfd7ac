"""A profile: layers of knobs, resolved to the arithmetic of each operator."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import tomli_w

from fakelowp.errors import Error, Unsupported
from fakelowp.profiles.arithmetic import Arithmetic, parse_knobs
from fakelowp.profiles.formats import FP16, FP64, Format
from fakelowp.profiles.tables import Table
from fakelowp.records import Trait, names_with, record_of

VERSION = 2  # version 1 had no [known]
# How an operator's arithmetic is known: from the device or the real software, or from a third party's model.
GRADES = ("measured", "simulated")
ASSUMED = "assumed"
MAX_TENSOR_CORE_BLOCK = 1024
# In the order in which they are tried on each node.
REWRITES = (
    *("glow_defaults", "fold_constants", "fold_batch_norm", "fold_scale_and_shift", "matmul_add_to_gemm"),
    *(
        "drop_single_sums",
        "cancel_quantize_pairs",
        "requantize_int8_fc",
        "fuse_layer_norm_affine",
        "fuse_int8",
    ),
)

Knobs = Mapping[str, Any]

_GENERAL = ("rounding", "subnormals", "overflow")


@dataclass(frozen=True)
class TensorCore:
    """The knobs that matrix products take for some input formats and one accumulator."""

    formats: tuple[Format, ...]
    accumulator: Format
    knobs: Knobs


@dataclass(frozen=True)
class Profile:
    """Later layers win: `knobs`, the matching `tensor_cores` row, `operators`, then `everywhere`."""

    name: str = field(compare=False)
    description: str = field(default="", compare=False)
    knobs: Knobs = field(default_factory=dict)
    tensor_cores: tuple[TensorCore, ...] = ()
    operators: Mapping[str, Knobs] = field(default_factory=dict)
    everywhere: Knobs = field(default_factory=dict)  # a backend string's knobs
    tables: Mapping[tuple[Format, str], Table] = field(default_factory=dict)
    rewrites: tuple[str, ...] = ()
    known: Mapping[str, str] = field(default_factory=dict, compare=False)  # one of GRADES, by operator
    _resolved: dict[Any, Arithmetic] = field(default_factory=dict, init=False, compare=False, repr=False)

    def __str__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.arithmetic())

    @property
    def format(self) -> Format:
        return self.arithmetic().format

    def grade(self, operator: str) -> str:
        return self.known.get(operator, ASSUMED)

    def graded(self, grade: str) -> list[str]:
        return sorted(name for name in names_with(Trait.COMPUTES) if self.grade(name) == grade)

    @cached_property
    def is_stochastic(self) -> bool:
        layers = [vars(self.arithmetic()), *self.operators.values()]
        return any("stochastic" in knobs.values() for knobs in layers)

    def with_knobs(self, /, **given: Any) -> "Profile":
        """This profile with each knob replaced for every operator, as in a backend string."""
        knobs = parse_knobs(given, repr(self.name))
        suffix = "".join(f",{name}={_plain(value)}".lower() for name, value in knobs.items())
        kept = _without_sites(self.everywhere, knobs, narrow_sums=False)
        return replace(self, name=self.name + suffix, everywhere={**kept, **knobs})

    def arithmetic(self, operator: str = "", declared: Format | None = None) -> Arithmetic:
        """What `operator` computes. `declared` is the node's own format in a mixed-precision graph."""
        key = operator, declared
        if key not in self._resolved:
            self._resolved[key] = self._resolve(operator, declared)
        return self._resolved[key]

    def _resolve(self, operator: str, declared: Format | None) -> Arithmetic:
        own = self.operators.get(operator, {})
        forced = dict(self.everywhere)
        merged = {**self.knobs, **own, **forced}
        if declared and merged.get("format") != FP64:
            if not declared.is_narrow:
                return Arithmetic(format=declared)
            forced["format"] = merged["format"] = declared
        format = merged.get("format", FP16)
        accumulator = merged.get("accumulator") or format
        is_product = bool(operator) and Trait.PRODUCT in record_of(operator).traits
        core = self._tensor_core(format, accumulator) if is_product else {}
        knobs = {**_without_sites({**self.knobs, **core, **own}, forced, accumulator.is_narrow), **forced}
        if not is_product and (self.tensor_cores or knobs.get("alignment_bits")):
            knobs |= {"alignment_bits": 0, "block": own.get("block", 0)}  # a core's block is its own
        if knobs.get("alignment_bits") and not 1 <= knobs.get("block", 0) <= MAX_TENSOR_CORE_BLOCK:
            raise Error(f"{self.name}: a tensor core needs a block from 1 to {MAX_TENSOR_CORE_BLOCK}")
        return Arithmetic(**knobs, table=self.tables.get((format, operator)))

    def _tensor_core(self, format: Format, accumulator: Format) -> Knobs:
        if not self.tensor_cores or not format.is_narrow:
            return {}
        for core in self.tensor_cores:
            if format in core.formats and accumulator == core.accumulator:
                return core.knobs
        pairs = ", ".join(
            f"{each} into {core.accumulator}" for core in self.tensor_cores for each in core.formats
        )
        raise Unsupported(f"{self.name} cannot sum {format} products into {accumulator}; it has {pairs}")

    def to_toml(self) -> str:
        """The whole profile as a file that needs no other."""
        tables: dict[str, dict[str, str]] = {}
        for (format, operator), table in self.tables.items():
            tables.setdefault(format.name, {})[operator] = table.to_text()
        sections = {
            "description": self.description,
            "rewrites": list(self.rewrites),
            "tensor_core": [
                {"formats": list(map(str, core.formats)), "accumulator": str(core.accumulator)}
                | _plain_knobs(core.knobs)
                for core in self.tensor_cores
            ],
            "operators": {name: _plain_knobs(knobs) for name, knobs in self.operators.items()},
            "everywhere": _plain_knobs(self.everywhere),
            "known": {grade: names for grade in GRADES if (names := self.graded(grade))},
            "tables": tables,
        }
        filled = {key: value for key, value in sections.items() if value}
        return tomli_w.dumps({"version": VERSION, **_plain_knobs(self.knobs), **filled})


def _without_sites(knobs: Knobs, forced: Knobs, narrow_sums: bool) -> dict[str, Any]:
    """A forced general knob also replaces its per-site forms, except those of a wide accumulator."""
    endings = tuple(f"_{name}" for name in _GENERAL if name in forced)
    return {
        name: value
        for name, value in knobs.items()
        if not name.endswith(endings) or (name.startswith("accumulator_") and not narrow_sums)
    }


def _plain(value: Any) -> Any:
    return value.name if isinstance(value, Format) else "format" if value is None else value


def _plain_knobs(knobs: Knobs) -> dict[str, Any]:
    return {name: _plain(value) for name, value in knobs.items()}
