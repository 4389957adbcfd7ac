"""The little language in which builders draw a case.

Every decision is one pick from a list, so Hypothesis, a seeded generator and the shrinker can
each drive the same builder.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fakelowp.graph import Graph, Node, Tensors, TensorType
from fakelowp.profiles.formats import BF16, FP16
from fakelowp.records import Registry
from fakelowp.strategies.case import Blueprint, Case
from fakelowp.strategies.sizes import LONGEST, likely_sizes, real_shapes
from fakelowp.strategies.values import EXHAUSTIVE, FOR_LONG_SUMS, PATTERNS, Shape, Use, draw_values

Option = TypeVar("Option")
Choose = Callable[[Sequence[Any]], Any]

MOST_ELEMENTS = 2**14


class Drawn(NamedTuple):
    name: str
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)


class Sketch:
    """A case being drawn. Options are listed simplest first, and repeated to make them likelier."""

    def __init__(
        self, blueprint: Blueprint, regimes: Sequence[str], choose: Choose, choose_main_size: Choose
    ) -> None:
        self._given, self._choose, self._choose_main_size = blueprint, choose, choose_main_size
        self._choices: dict[str, Any] = {}
        self._options: dict[str, Sequence[Any]] = {}
        self._arrays: Tensors = {}
        self._feeds: Tensors = {}
        self._constants: Tensors = {}
        self._scope = ""
        self._all_constant = False
        self.nodes: list[Node] = []
        self.floats: list[Drawn] = []  # the inputs and results that later nodes may read again
        self.exposed: list[str] = []  # outputs of the graph, although a node reads them
        self.pinned = ""  # the arithmetic of every node, as for a fake operator
        self.format, self.room = blueprint.format, blueprint.room
        self.regime = self.pick("regime", regimes)
        self._seed = self._decide("seed", range(2**32), range(2**32))
        self._weights = self.pick("weights", ("inputs", "constants", "constants", "mixed"))
        self.dtype = np.dtype(np.float32) if blueprint.dtype is None else blueprint.dtype
        if blueprint.dtype is None and self.format in (FP16, BF16) and self.rarely("stored narrow", 12):
            self.dtype = np.dtype(self.format.dtype)

    def _decide(
        self, label: str, allowed: Sequence[Option], likely: Sequence[Option], main: bool = False
    ) -> Option:
        label = self._scope + label
        given, choose = self._given.choices, self._choose_main_size if main else self._choose
        value = given[label] if label in given and given[label] in allowed else choose(likely)
        self._choices[label], self._options[label] = value, allowed
        return value

    def pick(self, label: str, options: Sequence[Option]) -> Option:
        return self._decide(label, options, options)

    def rarely(self, label: str, one_in: int = 2) -> bool:
        return self.pick(label, (False,) * (one_in - 1) + (True,))

    def attributes(self, **options: Sequence[Any]) -> dict[str, Any]:
        """Picks each attribute. None stands for its default."""
        return {name: self.pick(name, values) for name, values in options.items()}

    def size(
        self, label: str, least: int = 1, most: int = LONGEST, beside: int = 1, main: bool = False
    ) -> int:
        """The length of an axis in a tensor that has `beside` elements for each step along it."""
        most = max(min(most, max(self.room, MOST_ELEMENTS) // max(beside, 1)), least, 1)
        axis = "any" if not main else "long" if self.regime in FOR_LONG_SUMS else "main"
        likely = likely_sizes(least, most, axis)
        if self.room:
            distinct = sorted(set(likely))
            likely = tuple(distinct[len(distinct) // 2 :])
        return self._decide(label, range(least, most + 1), likely, main)

    def real_size(self, label: str, sizes: Sequence[int], beside: int = 1) -> int:
        """One of the sizes that models have, as far as there is room for `beside` elements at each step."""
        most = max(self.room // max(beside, 1), 1)
        fitting = [size for size in sizes if size <= most] or [most]
        return self._decide(label, range(1, max(fitting) + 1), fitting)

    def sizes(self, real: Mapping[str, Sequence[int]] | None = None, /, **most: int) -> list[int]:
        """The lengths of several short axes. `real` has those that some of them take at real sizes."""
        real = real if real and self.room else {}
        return [
            self.real_size(label, real[label]) if label in real else self.size(label, most=each)
            for label, each in most.items()
        ]

    def shape(
        self, ranks: Sequence[int], main: int | None = None, empty: slice = slice(0), most: int = LONGEST
    ) -> Shape:
        """The `main` axis, or else any one, may be long. Those in `empty` may have no elements."""
        if self.regime == EXHAUSTIVE:
            return (self._decide("length", range(1, PATTERNS + 1), (PATTERNS,)),)
        rank = self.pick("rank", ranks)
        axes = range(-rank, 0)
        if not rank:
            return ()
        if self.room:  # an operator that limits its axes is costly, so it gets less
            limits = (self.room, self.room) if most == LONGEST else (self.room // 4, 4 * most)
            model = enumerate(self.pick("real shape", real_shapes(rank, *limits)), -rank)
            return tuple(self._decide(f"size {axis}", range(1, size + 1), (size,)) for axis, size in model)
        longest = self.pick("main axis", (-1, *axes[::-1])) if main is None else axes[main]
        sizes: dict[int, int] = {}
        for axis in (longest, *(axis for axis in reversed(axes) if axis != longest)):
            beside = prod(max(size, 1) for size in sizes.values()) * (8 if sizes else 1)
            sizes[axis] = self.size(f"size {axis}", int(axis not in axes[empty]), most, beside, not sizes)
        return tuple(sizes[axis] for axis in axes)

    def axis(self, x: Drawn, first: int = 0) -> int:
        """An axis from `first` on, most often the longest, counted from either end."""
        axes = range(-1, first - x.rank - 1, -1)
        axis = self.pick("axis", (*axes, *[max(axes, key=x.shape.__getitem__)] * len(axes)))
        return axis + x.rank if self.rarely("axis from the front") else axis

    @property
    def in_net(self) -> bool:
        return bool(self._scope)

    @contextmanager
    def scope(self, name: str, constants: bool = False) -> Iterator[None]:
        """Names what is drawn inside apart from the rest. With `constants`, all its weights are such."""
        outer = self._scope, self._all_constant
        self._scope += f"{name}_"
        self._all_constant |= constants
        yield
        self._scope, self._all_constant = outer

    def array(
        self, label: str, shape: Shape, make: Callable[[np.random.Generator], np.ndarray]
    ) -> np.ndarray:
        """Random data. The shrinker may crop it, or set elements to 0 or 1, or cut their low bits."""
        name = self._scope + label
        array = self._kept(name, shape)
        if array is None:
            array = np.asarray(make(np.random.default_rng([self._seed, zlib.crc32(name.encode())])))
        self._arrays[name] = array
        return array

    def _kept(self, name: str, shape: Shape) -> np.ndarray | None:
        array = self._given.arrays.get(name)
        if array is None or array.shape == shape:
            return array
        if array.size == prod(shape):
            return array.reshape(shape)
        wanted = (1,) * (array.ndim - len(shape)) + shape
        if len(wanted) != array.ndim or any(np.greater(wanted, array.shape)):
            return None
        starts = np.subtract(array.shape, wanted) * self._given.keep_ends
        return array[tuple(map(slice, starts, starts + wanted))].reshape(shape).copy()

    def values(
        self, label: str, shape: Shape, scale: float = 1.0, dtype: Any = None, role: Use = "factor"
    ) -> np.ndarray:
        """Floats of the case's regime."""
        dtype, role = np.dtype(dtype or self.dtype), role if self._arrays else "first"
        drawn = self.array(
            label,
            shape,
            lambda rng: draw_values(rng, self.regime, shape, self.format, dtype, role=role, scale=scale),
        )
        with np.errstate(all="ignore"):
            return drawn.astype(dtype, copy=False)

    def integers(self, label: str, shape: Shape, end: int, dtype: Any = np.int64) -> np.ndarray:
        """Whole numbers from 0 up to `end`."""
        return np.asarray(self.array(label, shape, lambda rng: rng.integers(end, size=shape)) % end, dtype)

    def feed(self, label: str, array: Any) -> Drawn:
        return self._store(self._feeds, label, array)

    def constant(self, label: str, array: Any, dtype: Any = None) -> Drawn:
        return self._store(self._constants, label, np.asarray(array, dtype))

    def weight(self, label: str, array: Any) -> Drawn:
        """A constant or an input, as the case has it."""
        mixed = self._weights == "mixed" and self.rarely(f"{label} is constant")
        constant = self._all_constant or self._weights == "constants" or mixed
        return self._store(self._constants if constant else self._feeds, label, array)

    def _store(self, place: Tensors, label: str, array: Any) -> Drawn:
        place[self._scope + label] = np.asarray(array)
        return Drawn(self._scope + label, np.shape(array))

    def data(self, label: str, shape: Shape, positive: bool = False) -> Drawn:
        values = self.values(label, shape)
        self.floats.append(self.feed(label, np.abs(values) if positive else values))
        return self.floats[-1]

    def parameter(self, label: str, shape: Shape, scale: float = 1.0) -> Drawn:
        return self.weight(label, self.values(label, shape, scale))

    def addend(self, label: str, shape: Shape) -> Drawn:
        """A parameter that is added to a product."""
        return self.weight(label, self.values(label, shape, role="addend"))

    def operand(self, label: str, shape: Shape) -> Drawn:
        """A new parameter, or an earlier tensor of this shape, as in a residual connection."""
        earlier = [each for each in self.floats if each.shape == shape]
        if earlier and not self._all_constant and self.rarely(f"{label} is reused", 2 if self.nodes else 10):
            return earlier[self.pick(f"{label} reuses", range(len(earlier)))]
        return self.parameter(label, shape)

    def add(
        self,
        op: str,
        inputs: Sequence[Drawn | None],
        shape: Shape,
        *,
        also: Sequence[str] = (),
        is_float: bool = True,
        **attributes: Any,
    ) -> Drawn:
        """Adds a node, and returns its first output, which has this shape. `also` names the others."""
        domain, _, op = op.rpartition(".")
        name = self._scope + op.lower()
        while any(node.name == name for node in self.nodes):
            name += "_"
        names = [each.name if each else "" for each in inputs]
        while names and not names[-1]:
            names.pop()
        given = {
            key: float(np.float32(value)) if isinstance(value, float) else value
            for key, value in attributes.items()
            if value is not None
        }
        outputs = (name, *(f"{name}_{each}" for each in also))
        self.nodes.append(Node(op, tuple(names), outputs, given, domain=domain, pinned=self.pinned))
        result = Drawn(name, tuple(shape))
        if is_float:
            self.floats.append(result)
        if name in self._given.cuts and (array := self._kept(name, result.shape)) is not None:
            self._feeds[name] = self._arrays[name] = array
        return result

    def finish(self) -> Case:
        read = {name for node in self.nodes for name in node.inputs}.difference(self.exposed)
        nodes = tuple(node for node in self.nodes if node.name not in self._feeds)
        made = [name for node in nodes for name in node.outputs]
        outputs = [name for name in made if name in self._given.outputs]
        inputs = {name: TensorType.of(array) for name, array in self._feeds.items()}
        graph = Graph(nodes, inputs, (), self._constants, self._given.operator)
        graph = graph.pruned(outputs or [name for name in made if name not in read])
        feeds = {name: self._feeds[name] for name in graph.inputs}
        blueprint = replace(self._given, choices=self._choices, options=self._options, arrays=self._arrays)
        return Case(blueprint.operator, self.regime, graph, feeds, blueprint)


Builder = Callable[[Sketch], object]

cases = Registry[Builder]("cases")
nets = Registry[Builder]("cases")  # those of several operators


@dataclass(frozen=True)
class Layer:
    """A builder that extends any float tensor of a suitable rank, so random graphs can use it too.

    The other fields describe the input that it gets when it is swept alone.
    """

    apply: Callable[[Sketch, Drawn], Drawn]
    ranks: Sequence[int] = (1, 1, 2, 2, 2, 3, 3, 4, 0)
    main: int | None = None
    empty: tuple[int | None, ...] = (None,)  # a slice of the axes that may be empty
    most: int = LONGEST
    positive: bool = False  # whether it is undefined below zero
    unary: bool = False  # whether one run can try every input
    scales: bool = False  # whether it keeps its cost down at real sizes, and so needs no `most` there

    def __call__(self, s: Sketch) -> Drawn:
        positive = self.positive and s.regime != EXHAUSTIVE and not s.rarely("negative inputs", 4)
        shape = s.shape(
            self.ranks, self.main, slice(*self.empty), LONGEST if s.room and self.scales else self.most
        )
        return self.apply(s, s.data("x", shape, positive))


BATCH_ONLY = (1,)
NEVER = (0,)


class Probe(NamedTuple):
    """The inputs on which `probe` learns an operator's arithmetic."""

    shapes: tuple[Shape, ...] = ((512,),)
    terms: int = 0  # in each sum
    variants: tuple[dict[str, Any], ...] = ({},)  # of the attributes
    long: Shape = ()  # an input with more terms than a narrow format can count
    as_product: Callable[[np.ndarray, np.ndarray], Tensors] | None = None  # feeds that make it give a @ b
    apart: Callable[..., str] = lambda **attributes: ""  # names a form that is another computation


probes = Registry[Probe]("cases")
