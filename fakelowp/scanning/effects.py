"""Experiments: the outputs' errors when some nodes follow the profile and the rest stay in fp32."""

import math
from collections.abc import Collection, Sequence

from fakelowp.errors import Error
from fakelowp.graph import Tensors
from fakelowp.scanning.events import Diagnosis
from fakelowp.scanning.stepping import Stepper
from fakelowp.scanning.survey import Suspect
from fakelowp.scanning.trial import Trial
from fakelowp.scanning.truth import Truth

Errors = dict[str, float]  # of each output


class Experiments:
    """An experiment that starts at or after the one before shares the wide run up to there."""

    def __init__(self, stepper: Stepper, feeds: Tensors, truth: Truth) -> None:
        self._stepper, self._feeds, self._truth = stepper, feeds, truth
        self._live, self._position = stepper.start(feeds), 0
        self._count = 0

    def _move_to(self, position: int) -> None:
        stepper = self._stepper
        if position < self._position:
            self._live, self._position = stepper.start(self._feeds), 0
        for node in stepper.walk(f"experiment {self._count}", self._position, position):
            stepper.advance(node, self._live, stepper.wide(node, self._live))
        self._position = position

    def diagnosis(self, suspect: Suspect) -> Diagnosis:
        self._move_to(suspect.position)
        return Diagnosis(Trial(self._stepper, suspect.node, self._live))

    def errors(self, group: Sequence[Suspect], without: Collection[str] = ()) -> Errors:
        """The group is in the graph's order. Its nodes round, but are spared the events in `without`."""
        if not group:
            return dict.fromkeys(self._truth.outputs, 0.0)
        self._count += 1
        self._move_to(group[0].position)
        stepper, live, spoilt = self._stepper, dict(self._live), {suspect.node for suspect in group}
        try:
            for node in stepper.walk(f"experiment {self._count}", self._position):
                outputs = (
                    Trial(stepper, node, live, without, watched=False).damaged()
                    if node in spoilt
                    else stepper.wide(node, live)
                )
                stepper.advance(node, live, outputs)
        except Error:  # the same nodes ran on true values, so it is the damage that stopped them
            return dict.fromkeys(self._truth.outputs, math.inf)
        return self._truth.errors(live)
