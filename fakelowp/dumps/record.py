"""A failure as plain data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fakelowp.backends.builtin import PROFILE_BACKENDS
from fakelowp.comparison import Criterion
from fakelowp.graph import Graph, Tensors
from fakelowp.profiles import Profile


@dataclass(frozen=True)
class Side:
    """One of the two backends."""

    name: str
    profile: Profile | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    fallback: "Side | None" = None

    @property
    def engine(self) -> str:
        """Which of ours this is, if the recorded profile is all that it takes to build it."""
        name = re.split("[:,]", self.name)[0]
        return name if name in PROFILE_BACKENDS and self.profile else ""


class Trials(NamedTuple):
    """More runs of the same graph on the backend in question, stacked along a new first axis.

    A shrunk case has so few numbers that almost any story fits it. These are what rule stories out.
    """

    inputs: Tensors  # those that were drawn afresh, constants among them
    outputs: Tensors


@dataclass(frozen=True, eq=False)
class Dump:
    graph: Graph
    feeds: Tensors
    backend: Side
    against: Side
    criterion: Criterion
    verdict: str
    summary: str
    actual: Tensors | None = None  # None if that side failed, or was never run
    expected: Tensors | None = None
    output_gradients: Tensors | None = None
    trials: Trials | None = None
    blames_against: bool = False  # whether it is `against` whose outputs call for an explanation
    stderr: str = ""
    seed: int | None = None
    figures: Mapping[str, Any] = field(default_factory=dict)
    placement: Mapping[str, str] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    libraries: tuple[str, ...] = ()  # to be shown, never loaded
    explanation: str = ""
    matches: tuple[str, ...] = ()
