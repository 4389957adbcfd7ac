"""The changes to a profile that could matter to a graph."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fakelowp.errors import Error
from fakelowp.graph import Graph, Tensors
from fakelowp.graph.nodes import nested
from fakelowp.profiles import KNOBS, REWRITES, Arithmetic, Profile, builtin_names, load_builtin
from fakelowp.profiles.formats import FORMATS
from fakelowp.records import OPERATORS, Trait, record_of

_POWERS = tuple(2**exponent for exponent in range(1, 11))
_OPERAND_FORMATS = (
    *("format", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"),
    *("e4m3@tensor", "e4m3@row", "e4m3@128", "e4m3@128x128"),
    *("mxfp8", "mxfp4", "nvfp4", "int8@row", "int4@32", "uint4@128"),
)
# These knobs are tried only where the profile has what they change. Another unit is tried as a profile.
_NEEDS: dict[str, Callable[[Arithmetic], object]] = {
    **dict.fromkeys(("core_products", "alignment", "groups", "join_bits"), lambda each: each.alignment_bits),
    **dict.fromkeys(("block_sum", "join", "promotion", "split_k"), lambda each: each.has_core),
    **dict.fromkeys(("activations", "weights"), lambda each: each.unquantised),
    **dict.fromkeys(
        ("scaled_products", "scale_rounding", "scale_order", "scale_fma"), lambda each: each.scalings
    ),
    "split_scheme": lambda each: each.has_core,
    "fidelity": lambda each: each.core_products == "phased",
    "tininess": lambda each: each.for_sums.subnormals != "keep",
    "exempt": lambda each: False,
}

# For knobs with too many values to try: the usual ones, then the others that are worth trying.
_VALUES: dict[str, tuple[Sequence[Any], Sequence[Any]]] = {
    "format": (("fp16", "bf16", "tf32", "fp32"), [name for name in FORMATS if name != "fp64"]),
    "accumulator": (("fp16", "bf16", "tf32", "fp32", "fp64"), [f"e8m{bits}" for bits in range(11, 23)]),
    "block": ((0, *_POWERS), (*range(1, 257), *range(272, 1025, 16), 2048, 4096)),
    "split": ((1, 2, 4, 8), (*range(3, 17), 32, 64)),
    "lanes": ((1, *_POWERS[:6]), (*range(3, 33), *_POWERS[6:8])),
    "alignment_bits": ((0, 23, 24, 25), range(10, 33)),
    "min_exponent": ((-1000,), (-133, -132, -126, *range(-24, -13))),
    "kept_bits": ((13, 23), range(7, 23)),
    "fidelity": ((1, 2, 3, 4), ()),
    "join_bits": ((0, 23, 26), range(10, 33)),
    "activations": (_OPERAND_FORMATS, ()),
    "weights": (_OPERAND_FORMATS, ()),
    "exempt": (("",), ()),
    "promotion": ((0, 128), (32, 64, 256, 512)),
    "split_k": ((1, 2, 3, 4), range(5, 17)),
    "seed": ((), ()),
    "cast": ((), ()),
}


@dataclass(frozen=True)
class Change:
    """A knob's new value, or one of `profile=NAME`, `tables=none`, `rewrite=NAME` and `no_rewrite=NAME`."""

    name: str
    value: str
    usual: bool = True

    def __str__(self) -> str:
        return f"{self.name}={self.value}"

    def applied_to(self, profile: Profile) -> Profile:
        if self.name in KNOBS:
            return profile.with_knobs(**{self.name: self.value})
        if self.name == "profile":
            return load_builtin(self.value)
        name = f"{profile.name},{self}"
        if self.name == "tables":
            return replace(profile, name=name, tables={})
        rewrites = {*profile.rewrites} ^ {self.value}
        return replace(profile, name=name, rewrites=tuple(each for each in REWRITES if each in rewrites))


Changes = tuple[Change, ...]


def label(changes: Changes) -> str:
    return ",".join(map(str, changes))


def applied(changes: Changes, profile: Profile) -> Profile:
    for change in changes:
        profile = change.applied_to(profile)
    return profile


def go_together(first: Change, second: Change) -> bool:
    """A tensor core adds a power of two of products at a time."""
    if (first.name, second.name) == ("block", "alignment_bits"):
        return first.usual
    return first.name != second.name


def other_profiles(base: Profile) -> list[Change]:
    """Each built-in one as it is, and each matrix unit on the base's format too."""
    names = [*builtin_names()]
    for each in map(load_builtin, builtin_names()):
        if each.format != base.format and any(base.format in core.formats for core in each.tensor_cores):
            names.append(f"{each},format={base.format}")
    return [Change("profile", name) for name in names if load_builtin(name) != base]


def single_changes(graph: Graph, feeds: Tensors, base: Profile) -> list[Change]:
    """In the order of the knobs, so that a general one comes before its forms for single sites."""
    operators = {node.full_op for node in nested(graph.nodes)}
    # No sum has more terms than the largest tensor has elements.
    longest = max((array.size for array in (*feeds.values(), *graph.constants.values())), default=0)
    longest = max(longest, *(len(node.inputs) for node in graph.nodes)) + 1
    changes = [
        change
        for name in KNOBS
        if reaches(name, operators) and (name not in _NEEDS or _has(base, operators, _NEEDS[name]))
        for change in _values_of(name)
        if change.usual or _worth_trying(change, base, operators, longest)
    ]
    if any(operator in operators or len(operators) > 1 for _, operator in base.tables):
        changes.append(Change("tables", "none"))
    for rewrite in REWRITES:
        changes.append(Change("no_rewrite" if rewrite in base.rewrites else "rewrite", rewrite, usual=False))
    return changes


def reaches(knob: str, operators: set[str]) -> bool:
    """A general knob, which no operator lists, reaches all. Any may reach a step of a larger body."""
    if any(each.body and Trait.UNARY not in each.traits for each in map(record_of, operators)):
        return True
    listing = {name for name, operator in OPERATORS.all.items() if knob in operator.knobs}
    return not listing or not listing.isdisjoint(operators)


def _values_of(name: str) -> Iterator[Change]:
    values = KNOBS[name].values
    if name in _VALUES:
        usual, others = _VALUES[name]
        for value in dict.fromkeys((*usual, *others)):
            yield Change(name, str(value), value in usual)
    elif isinstance(values, range):
        yield from (Change(name, str(value), usual=False) for value in values[:64])
    else:
        for word in ("true", "false") if values is bool else values:
            # Only another run of the emulator draws the same stream.
            if word != "stochastic" or name == "rounding":
                yield Change(name, word, word not in ("stochastic", "flush_unsigned_and_nan"))


def _worth_trying(change: Change, base: Profile, operators: set[str], longest: int) -> bool:
    if change.name in ("block", "split", "lanes"):
        return int(change.value) <= longest
    if change.name in ("min_exponent", "kept_bits"):
        return _has(base, operators, lambda each: each.alignment_bits)
    return True


def _has(base: Profile, operators: set[str], feature: Callable[[Arithmetic], object]) -> bool:
    try:
        return any(feature(base.arithmetic(operator)) for operator in operators)
    except Error:
        return False
