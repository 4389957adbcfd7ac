"""The backends that follow a profile: the reference, `exact` and the emulator."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from fakelowp.backends.protocol import Abilities
from fakelowp.graph import Graph, Node
from fakelowp.graph.custom import is_registered
from fakelowp.graph.program import PlannedProgram
from fakelowp.profiles import Profile
from fakelowp.profiles.formats import FP64
from fakelowp.records import Trait


class ProfileBackend(ABC):
    kind: ClassVar[str]

    def __init__(self, profile: Profile) -> None:
        self.profile, self.abilities = profile, Abilities(profile=profile)
        self.name = f"{self.kind}:{profile.name}"

    def supports(self, node: Node, graph: Graph) -> bool:
        return is_registered(node) if node.is_custom else node.is_built_in

    @abstractmethod
    def compile(self, graph: Graph) -> PlannedProgram: ...


class Reference(ProfileBackend):
    kind = "reference"

    def supports(self, node: Node, graph: Graph) -> bool:
        return super().supports(node, graph) or node.has(Trait.PREPARES)

    def compile(self, graph: Graph) -> PlannedProgram:
        from fakelowp.reference import ReferenceEngine

        return PlannedProgram(graph, self.profile, ReferenceEngine())


class Exact(Reference):
    """The reference in float64. It rounds nothing, and ignores pinned arithmetic."""

    def __init__(self) -> None:
        super().__init__(Profile("exact", "float64 throughout", {"format": FP64}))
        self.name = "exact"


class Emulator(ProfileBackend):
    kind = "emulator"

    def compile(self, graph: Graph) -> PlannedProgram:
        from fakelowp.emulator import ReplayingProgram

        return ReplayingProgram(graph, self.profile)


PROFILE_BACKENDS: dict[str, Callable[[Profile], ProfileBackend]] = {
    "reference": Reference,
    "emulator": Emulator,
}
