"""A profile: layers of knobs, resolved to the arithmetic of each operator."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import tomli_w

from fakelowp.errors import Error, Unsupported
from fakelowp.profiles.arithmetic import Arithmetic, parse_knobs
from fakelowp.profiles.formats import FP16, FP64, Format, Scaling
from fakelowp.profiles.tables import Table
from fakelowp.records import OPERAND_KNOBS, Trait, names_with, record_of

VERSION = 2  # version 1 had no [known]
# How an operator's arithmetic is known: from the device or the real software, or from a third party's model.
GRADES = ("measured", "simulated")
ASSUMED = "assumed"
MAX_TENSOR_CORE_BLOCK, MAX_UNALIGNED_BLOCK = 1024, 16
# In the order in which they are tried on each node.
REWRITES = (
    *("glow_defaults", "fold_constants", "fold_batch_norm", "fold_scale_and_shift", "matmul_add_to_gemm"),
    *("drop_single_sums", "cancel_quantize_pairs", "requantize_int8_fc"),
    *("fuse_layer_norm_affine", "fuse_int8"),
)

Knobs = Mapping[str, Any]

_GENERAL = ("rounding", "subnormals", "overflow")


@dataclass(frozen=True)
class TensorCore:
    """The knobs that matrix products take for some input formats and one accumulator."""

    formats: tuple[Format | Scaling, ...]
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
        suffix = "".join(f",{name}={_spelt(value)}" for name, value in knobs.items())
        kept = _without_sites(self.everywhere, knobs, narrow_sums=False)
        return replace(self, name=self.name + suffix, everywhere={**kept, **knobs})

    def arithmetic(self, operator: str = "", declared: Format | None = None) -> Arithmetic:
        """What `operator` computes. `declared` is the node's own format in a mixed-precision graph."""
        key = operator, declared
        if key not in self._resolved:
            self._resolved[key] = self._resolve(operator, declared)
        return self._resolved[key]

    def _resolve(self, operator: str, declared: Format | None, quantises: bool = True) -> Arithmetic:
        base, own, forced = self.knobs, self.operators.get(operator, {}), dict(self.everywhere)
        merged = {**base, **own, **forced}
        is_product = bool(operator) and Trait.PRODUCT in record_of(operator).traits
        chosen = [merged.get("activations"), merged.get("weights")]
        quantises = quantises and is_product and any(chosen) and FP64 not in (merged.get("format"), declared)
        if declared and merged.get("format") != FP64:
            if not declared.is_narrow:
                if not quantises:
                    return Arithmetic(format=declared)
                base, own, forced = {}, {}, {name: merged[name] for name in OPERAND_KNOBS if name in merged}
                merged = dict(forced)
            forced["format"] = merged["format"] = declared
        format = merged.get("format", FP16)
        accumulator = merged.get("accumulator") or self._accumulator(format)
        native = self._native([each or format for each in chosen], accumulator) if quantises else None
        core = native if native is not None else self._tensor_core(format, accumulator) if is_product else {}
        knobs = {**_without_sites({**base, **core, **own}, forced, accumulator.is_narrow), **forced}
        if accumulator != format:
            knobs["accumulator"] = accumulator
        if not is_product and (self.tensor_cores or knobs.get("alignment_bits") or "block_sum" in knobs):
            knobs |= {"alignment_bits": 0, "block": own.get("block", 0)}  # a core's block is its own
            knobs.pop("block_sum", None)
        if quantises:
            knobs |= {"native": native is not None, "unquantised": self._resolve(operator, declared, False)}
        elif operator:
            knobs |= {"activations": None, "weights": None}
        return self._checked(Arithmetic(**knobs, table=self.tables.get((format, operator))))

    def _checked(self, arithmetic: Arithmetic) -> Arithmetic:
        most = MAX_TENSOR_CORE_BLOCK if arithmetic.alignment_bits else MAX_UNALIGNED_BLOCK
        if arithmetic.has_core and not 1 <= arithmetic.block <= most:
            raise Error(f"{self.name}: a tensor core needs a block from 1 to {most}")
        scaling, block = arithmetic.block_scaling, arithmetic.block
        if arithmetic.alignment_bits and arithmetic.groups == "sixteens":
            if (
                not scaling
                or block % 16
                or block > 128
                or {each.name for each in arithmetic.factor_formats} != {"e2m1"}
            ):
                raise Error(
                    f"{self.name}: groups=sixteens needs block-scaled fp4, and a block of 1 to 8 groups"
                )
        elif scaling and (not arithmetic.alignment_bits or scaling.recipe != "mx" or scaling.size % block):
            raise Error(
                f"{self.name}: {scaling} needs groups=sixteens, or an aligned block under one MX scale"
            )
        return arithmetic

    def _accumulator(self, format: Format) -> Format:
        """Where none is set: the format itself, unless the tensor cores sum it only into another."""
        offered = [core.accumulator for core in self.tensor_cores if format in core.formats]
        return offered[0] if offered and format not in offered else format

    def _row(self, formats: list[Any], accumulator: Format) -> Knobs | None:
        rows = (core for core in self.tensor_cores if core.accumulator == accumulator)
        return next((core.knobs for core in rows if all(each in core.formats for each in formats)), None)

    def _native(self, formats: list[Format | Scaling], accumulator: Format) -> Knobs | None:
        """The knobs of the unit that takes these operands as they are, if there is one."""
        recipes = {each.recipe if isinstance(each, Scaling) else "plain" for each in formats}
        if recipes <= {"int", "uint"}:
            return {}  # integers are summed exactly on any device
        if recipes == {"plain"} and not self.tensor_cores:
            return {}
        if recipes <= {"plain", "float"}:
            formats = [getattr(each, "element", each) for each in formats]
        return self._row(formats, accumulator)

    def _tensor_core(self, format: Format, accumulator: Format) -> Knobs:
        if not self.tensor_cores or not format.is_narrow:
            return {}
        if (knobs := self._row([format], accumulator)) is not None:
            return knobs
        pairs = ", ".join(
            f"{each} into {core.accumulator}"
            for core in self.tensor_cores
            for each in core.formats
            if isinstance(each, Format)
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
    return "format" if value is None else value.name if isinstance(value, Format | Scaling) else value


def _spelt(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(_plain(value))


def _plain_knobs(knobs: Knobs) -> dict[str, Any]:
    return {name: _plain(value) for name, value in knobs.items()}
