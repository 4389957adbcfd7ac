"""One node alone under the profile, on the wide run's inputs: whatever goes wrong there is its own doing."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fakelowp.graph import Node, Tensors
from fakelowp.records import Trait
from fakelowp.scanning.codes import CodePair
from fakelowp.scanning.measures import Limits, is_float, plain, worst_error
from fakelowp.scanning.stepping import Stepper

RESULT = "result"


@dataclass(frozen=True)
class StepPair:
    name: str
    got: np.ndarray
    want: np.ndarray


class Trial:
    """`true` has the node's outputs in the wide run; `got` and `want` are those to compare.

    A computed input that the format cannot hold is its producer's fault. So both sides get it as
    infinite or zero, or as whole codes, and `want` differs from `true` where that matters. The node is
    spared the events in `without`. Only a trial that is `watched` has the steps inside the node.
    """

    def __init__(
        self, stepper: Stepper, node: Node, live: Tensors, without: Collection[str] = (), watched: bool = True
    ) -> None:
        self.stepper, self.node = stepper, node
        reads, self.arithmetic = stepper.arithmetic(node, live)
        limits = Limits(reads.for_results)
        self.inputs = {
            name: array if name in stepper.given else limits.without_lost(array)
            for name, array in stepper.with_codes_rounded(node, live).items()
        }
        self._want_steps: Tensors = {}
        self._got_steps: Tensors = {}
        wanted, got = (
            (self._want_steps, self._got_steps) if watched or node.has(Trait.QUANTISES) else (None, None)
        )
        self.true = self.want = stepper.wide(node, live, wanted)
        if any(array is not live[name] for name, array in self.inputs.items()):
            self.want = stepper.wide(node, self.inputs, wanted)
        if without:
            self.got = stepper.narrow_without(without, node, self.inputs)
        else:
            self.got = stepper.narrow(node, self.inputs, got)
        self.codes, self.is_activation, first = None, False, node.outputs[0]
        unshifted = [array for name, array in self._want_steps.items() if name.startswith("unshifted#")]
        self.quantises = bool(unshifted)
        if unshifted and node.has(Trait.QUANTISES):
            self.codes = CodePair(self.got[first], self.want[first], unshifted[-1])
            self.is_activation = not np.array_equal(
                unshifted[-1], self._want_steps.get("scaled#1", unshifted[-1]), equal_nan=True
            )
            self.got = self.got | {first: self.codes.without(without)} if without else self.got

    @cached_property
    def error(self) -> float:
        return self.codes.error if self.codes else worst_error(self.got, self.want, self.node.outputs)

    @cached_property
    def steps(self) -> list[StepPair]:
        """The float steps that both runs took, in order, and then the results."""
        pairs = [
            (name.partition("#")[0], got, self._want_steps.get(name)) for name, got in self._got_steps.items()
        ]
        pairs = [] if self.quantises else pairs  # the wide run took other steps
        result = pairs.pop()[0] if [*self._got_steps] == ["square#1"] else RESULT
        pairs += [(result, got, self.want[name]) for name, got in self.got.items()]
        return [
            StepPair(name, plain(got), plain(want))
            for name, got, want in pairs
            if want is not None and want.size and is_float(want) and got.shape == want.shape
        ]

    def damaged(self) -> Tensors:
        """The wide run's outputs with this node's own error in them, and no other."""
        if self.want is self.true:
            return self.got
        return {name: _shifted(true, self.got[name], self.want[name]) for name, true in self.true.items()}


def _shifted(true: np.ndarray, got: np.ndarray, want: np.ndarray) -> np.ndarray:
    if not true.shape == got.shape == want.shape:
        return got
    if not is_float(true):
        return np.where(got == want, true, got)
    return np.where(np.isfinite(want), plain(got) + (plain(true) - plain(want)), plain(true))
