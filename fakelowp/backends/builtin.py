"""The backends that follow a profile: the reference, `exact` and the emulator."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from fakelowp.float_flags import default_flags
from fakelowp.graph import Graph, Node
from fakelowp.graph.coverage import is_built_in
from fakelowp.graph.custom import is_registered
from fakelowp.graph.rewrites import rewrite
from fakelowp.graph.walk import Engine, Walk
from fakelowp.operators import PREPARING
from fakelowp.profiles import Profile
from fakelowp.profiles.formats import FP64


class ProfileBackend(ABC):
    kind: ClassVar[str]

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.name = f"{self.kind}:{profile.name}"

    def supports(self, node: Node, graph: Graph) -> bool:
        return is_registered(node) if node.domain else is_built_in(node)

    @default_flags
    def compile(self, graph: Graph) -> Walk:
        return Walk(rewrite(graph, self.profile), self.profile, self._engine())

    @abstractmethod
    def _engine(self) -> Engine[Any]: ...


class Reference(ProfileBackend):
    kind = "reference"

    def supports(self, node: Node, graph: Graph) -> bool:
        return super().supports(node, graph) or (not node.domain and node.op in PREPARING)

    def _engine(self) -> Engine[Any]:
        from fakelowp.reference import ReferenceEngine

        return ReferenceEngine()


class Exact(Reference):
    """The reference in float64. It rounds nothing, and ignores pinned arithmetic."""

    def __init__(self) -> None:
        super().__init__(Profile("exact", "float64 throughout", {"format": FP64}))
        self.name = "exact"


class Emulator(ProfileBackend):
    kind = "emulator"

    def _engine(self) -> Engine[Any]:
        from fakelowp.emulator import EmulatorEngine

        return EmulatorEngine()


PROFILE_BACKENDS: dict[str, Callable[[Profile], ProfileBackend]] = {
    "reference": Reference,
    "emulator": Emulator,
}
