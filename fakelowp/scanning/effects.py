"""Experiments: the outputs' errors when some nodes follow the profile and the rest stay in fp32."""

import math
from collections.abc import Collection, Sequence

from fakelowp.errors import Error
from fakelowp.graph import Node, Tensors
from fakelowp.graph.nodes import nested
from fakelowp.scanning.events import Diagnosis
from fakelowp.scanning.stepping import Stepper, Visit
from fakelowp.scanning.survey import Suspect
from fakelowp.scanning.trial import Trial
from fakelowp.scanning.truth import Truth

Errors = dict[str, float]  # of each output


class Experiments:
    """An experiment that starts at or after the one before shares the wide run up to there."""

    def __init__(self, stepper: Stepper, feeds: Tensors, truth: Truth) -> None:
        self._stepper, self._feeds, self._truth = stepper, feeds, truth
        self._live, self._position = stepper.start(feeds), 0
        self._done: dict[tuple[frozenset[object], ...], Errors] = {}
        self._positions = {each: at for at, node in enumerate(stepper.nodes) for each in nested([node])}

    def _move_to(self, position: int) -> None:
        stepper = self._stepper
        if position < self._position:
            self._live, self._position = stepper.start(self._feeds), 0
        for node in stepper.walk(f"experiment {len(self._done) + 1}", self._position, position):
            stepper.advance(node, self._live, stepper.wide(node, self._live))
        self._position = position

    def diagnosis(self, suspect: Suspect) -> Diagnosis:
        """In a loop, that of its worst trip."""
        self._move_to(self._positions[suspect.node])
        worst: list[Trial] = []

        def watch(stepper: Stepper, node: Node, live: Tensors) -> Tensors:
            worst[:] = [max([*worst, trial := Trial(stepper, node, live)], key=lambda each: each.error)]
            return trial.true

        _visitor({suspect.node}, watch)(self._stepper, self._stepper.nodes[self._position], self._live)
        return Diagnosis(*worst)

    def errors(self, group: Sequence[Suspect], without: Collection[str] = ()) -> Errors:
        """The group is in the graph's order. Its nodes round, but are spared the events in `without`."""
        if not group:
            return dict.fromkeys(self._truth.outputs, 0.0)
        if (key := (frozenset(group), frozenset(without))) not in self._done:
            self._done[key] = self._errors(group, without)
        return self._done[key]

    def _errors(self, group: Sequence[Suspect], without: Collection[str]) -> Errors:
        self._move_to(self._positions[group[0].node])
        stepper, live = self._stepper, dict(self._live)
        visit = _visitor(
            {each.node for each in group},
            lambda stepper, node, live: Trial(stepper, node, live, without, watched=False).damaged(),
        )
        try:
            for node in stepper.walk(f"experiment {len(self._done) + 1}", self._position):
                stepper.advance(node, live, visit(stepper, node, live))
        except Error:  # the same nodes ran on true values, so it is the damage that stopped them
            return dict.fromkeys(self._truth.outputs, math.inf)
        return self._truth.errors(live)


def _visitor(chosen: Collection[Node], special: Visit) -> Visit:
    """Runs the chosen nodes by `special`, also in subgraphs, and the others wide."""

    def visit(stepper: Stepper, node: Node, live: Tensors) -> Tensors:
        if stepper.opens(node):
            return stepper.enter(node, live, lambda inner, feeds: inner.run(inner.start(feeds), visit))
        return (
            special(stepper, node, live)
            if node in chosen and stepper.computes(node)
            else stepper.wide(node, live)
        )

    return visit
