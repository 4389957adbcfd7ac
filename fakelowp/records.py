"""The record that holds an operator's facts, and the registries through which the families add to it.

Nothing outside `fakelowp/operators/` and `reference/` knows an operator by name; it asks the record.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from fakelowp.errors import Unsupported, unknown

Entry = TypeVar("Entry")


class Registry(Generic[Entry]):
    """The entries, by name, that the file `part`.py in each family's folder adds when it is imported."""

    def __init__(self, part: str) -> None:
        self._part, self._entries = part, dict[str, Entry]()

    def __call__(self, *names: str) -> Callable[[Any], Any]:
        """A decorator that adds a function under these names."""

        def add(entry: Any) -> Any:
            self.update(dict.fromkeys(names, entry))
            return entry

        return add

    def update(self, entries: Mapping[str, Entry]) -> None:
        self._entries.update(entries)

    @cached_property
    def all(self) -> dict[str, Entry]:
        for file in sorted(Path(__file__).parent.glob(f"operators/*/{self._part}*")):
            import_module(f"fakelowp.operators.{file.parent.name}.{self._part}")
        return self._entries


class Role(enum.Enum):
    """What an input is to its operator."""

    DATA = enum.auto()  # the first that is a float gives the node its type
    PARAMETER = enum.auto()  # is rounded like data, but may have another type
    STATISTIC = enum.auto()  # a parameter that is measured, not trained
    VARIANCE = enum.auto()  # a statistic that is never negative
    TABLE = enum.auto()  # a parameter of which only the rows that are read are rounded
    INDEX = enum.auto()  # an index, size, axis or scale, which no profile rounds


UNROUNDED = (Role.TABLE, Role.INDEX)


class Trait(enum.Flag):
    NONE = 0
    # At most one of these says what it does with floats.
    COMPUTES = enum.auto()  # each engine has its own code for it, unless it has a body
    MOVES = enum.auto()  # copies or makes elements, and computes nothing
    CASTS = enum.auto()
    COMPARES = enum.auto()  # reads floats once they are rounded, and gives exact results
    PREPARES = enum.auto()  # makes weights in a Caffe2 init net; only the reference runs it

    OWN = enum.auto()  # ONNX lacks it; docs/arithmetic.md gives its signature
    UNARY = enum.auto()  # a function of one element, so a table can replace it
    ADDS = enum.auto()  # adds or subtracts its inputs, element by element
    SUMS = enum.auto()  # uses the accumulator
    PLAIN_SUM = enum.auto()  # its result is such a sum, at most scaled or shifted
    PRODUCT = enum.auto()  # multiplies matrices, on a tensor core where the profile has one
    REDUCES = enum.auto()  # folds whole axes away
    NORMALISES = enum.auto()  # its later outputs are statistics
    SAMPLES = enum.auto()  # interpolates an image; runtimes differ in which pixels get the weight 0
    WEIGHTED = enum.auto()  # its float constants are trained
    QUANTISED = enum.auto()  # one of Caffe2's int8 operators
    QUANTISES = enum.auto()  # its first result is codes: its step `scaled`, rounded, shifted and saturated
    DEQUANTISES = enum.auto()  # it reads codes, which are its inputs of the role TABLE
    RANDOM = enum.auto()  # draws from a seed, and so gives the same in every run of ours
    RESHAPES = enum.auto()  # a move that keeps whole runs of elements, so the result is no larger to round
    READS_SHAPE = enum.auto()  # and no values
    FLOAT_SHAPE = enum.auto()  # floats among its inputs decide its result's shape
    STAYS_WIDE = enum.auto()  # runtimes lack a narrow form of it
    FOLDS = enum.auto()  # a compiler may merge the arithmetic after it into its own
    ROUNDS_INSIDE = enum.auto()  # rounds to `format` between its stages, whatever `steps` says
    ONE_PASS_VARIANCE = enum.auto()  # ONNX defines its variance as the mean square less the squared mean


_SUM_KNOBS = ("accumulator", "accumulator_rounding", "accumulator_subnormals", "accumulator_overflow")
_ORDER_KNOBS = ("block", "block_subnormals", "tininess", "split", "lanes", "lane_fold", "order")
_CORE_KNOBS = (
    *("alignment_bits", "min_exponent", "kept_bits", "block_sum", "core_products", "fidelity", "alignment"),
    *("groups", "join", "join_bits"),
)
OPERAND_KNOBS = (
    *("activations", "weights", "exempt", "scaled_products", "scale_rounding", "scale_order", "scale_fma"),
    *("promotion", "split_k", "split_scheme"),
)
FMA_KNOBS = ("fma", "product_rounding", "product_subnormals", "product_overflow")


@dataclass(frozen=True, eq=False)
class Operator:
    """Facts, and no arithmetic on floats. The last of `roles` and of `results` repeats.

    Each function here takes the inputs by position (None if omitted) and the attributes by keyword.
    """

    name: str  # after its domain and a dot, if it has one
    traits: Trait = Trait.NONE
    attributes: Mapping[str, Any] = field(default_factory=dict)  # the defaults
    ignores: tuple[str, ...] = ()  # attributes that ask for a precision, which the profile decides instead
    roles: tuple[Role, ...] = (Role.DATA,)
    # "data" has the type of the data; "float" is a float even so; "statistic" is float32 where the data
    # is narrow; "state" has the widest type of the data, in which the node then computes; a number is the
    # input whose type it has; any other is a dtype's name.
    results: tuple[str | int, ...] = ("data",)
    unrounded: tuple[int, ...] = ()  # the inputs that it rounds by rules of its own
    recipe: str = ""  # the knob that chooses its formula
    more_knobs: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()  # Caffe2's names for it, which a profile may use too
    # The opset that gave an attribute each word; for "", that which gave the operator its present meaning.
    since: Mapping[str, int] = field(default_factory=dict)
    # Raises Error for inputs that do not go together. Of each input it may read the shape and dtype, and
    # with FLOAT_SHAPE the values of the indices.
    check: Callable[..., object] | None = None
    # On NumPy arrays: the whole of a move or a comparison, and else what it does with integers.
    exact: Callable[..., Any] | None = None
    # A decomposition. It first takes a graph.builder.Builder, and gives the names of the results.
    body: Callable[..., Any] | None = None
    # Control flow. It first takes a function for each subgraph by attribute, and the engine.
    control: Callable[..., Any] | None = None
    makes: Callable[..., Any] | None = None  # from the attributes alone, the dtype of its result
    typed_by: str = ""  # the attribute that, if it is set, is ONNX's code for the type of its first result
    # The results' shapes, where ONNX has no rule or another one. Where ONNX lacks the operator, it takes
    # the inputs' shapes; else the first's shape, and the others' values if they are known.
    shapes: Callable[..., Any] | None = None
    takes: Callable[..., bool] | None = None  # from the inputs' names, whether the engines run it
    variant: Callable[..., "Operator | None"] | None = None  # from the attributes, a record to use instead

    def role(self, position: int) -> Role:
        return self.roles[min(position, len(self.roles) - 1)]

    def result(self, position: int) -> str | int:
        return self.results[min(position, len(self.results) - 1)]

    def exactly(self, arrays: Sequence[Any], attributes: Mapping[str, Any]) -> list[np.ndarray]:
        """The results of `exact`, however many."""
        if not self.exact:
            raise Unsupported("it needs floating-point data" if self.traits else "the engines lack it")
        results = self.exact(*arrays, **attributes)
        return [*map(np.asarray, results if isinstance(results, tuple | list) else [results])]

    @property
    def implementations(self) -> int:
        """Two if each engine has code of its own for it. With one, an outside oracle must check it."""
        return 2 if Trait.COMPUTES in self.traits and not self.body else 1

    @cached_property
    def knobs(self) -> frozenset[str]:
        """Those that can change its bits, beside the general ones, which no operator lists."""
        sums = (*_SUM_KNOBS, *_ORDER_KNOBS) * (Trait.SUMS in self.traits)
        products = (*FMA_KNOBS, *_CORE_KNOBS, *OPERAND_KNOBS) * (Trait.PRODUCT in self.traits)
        return frozenset(filter(None, (self.recipe, *self.more_knobs, *sums, *products)))


OPERATORS = Registry[Operator]("records")
UNKNOWN = Operator("")  # stands for custom operators, and those that the engines lack


def record(name: str, traits: Trait, **facts: Any) -> Operator:
    OPERATORS.update({name: (operator := Operator(name, traits, **facts))})
    return operator


def record_of(name: str) -> Operator:
    return OPERATORS.all.get(name, UNKNOWN)


def names_with(traits: Trait) -> list[str]:
    """The operators that have any of these traits."""
    return [name for name, operator in OPERATORS.all.items() if operator.traits & traits]


def operator_named(text: str, where: str = "") -> str:
    """The operator that a profile means by `text`, in any letter case."""
    known = {each: name for name in names_with(Trait.COMPUTES) for each in (name, *record_of(name).aliases)}
    for spelling, name in known.items():
        if spelling.lower() == text.lower():
            return name
    raise unknown("operator", text, known, where)
