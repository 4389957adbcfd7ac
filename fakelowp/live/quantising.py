"""What `activations` and `weights` need in a live program: exempt modules, and straight-through gradients."""

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor

from fakelowp.emulator.direct import round_array, round_scaled
from fakelowp.float_flags import default_flags
from fakelowp.live.nodes import array_of
from fakelowp.live.places import Places
from fakelowp.profiles import Arithmetic
from fakelowp.profiles.formats import Scaling

_MOST_PRODUCTS = 2**16  # that wait for their backward pass


class _Forward(NamedTuple):
    weight: int  # its side
    by_columns: tuple[bool, ...]  # of each operand; autograd then transposes the product for its gradient


class Quantiser:
    def __init__(self, arithmetic: Arithmetic, weights: Container[torch.UntypedStorage]) -> None:
        self._arithmetic, self._weights, self._places = arithmetic, weights, Places()
        self._forwards: dict[int, _Forward] = {}  # by autograd's number for the node
        self.has_exempted = False

    def exempts(self) -> bool:
        """Whether the module that is at work is left alone."""
        found = bool(self._arithmetic.exempt) and self._arithmetic.leaves_alone(self._places.here().module)
        self.has_exempted |= found
        return found

    def operands(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Autograd saves a product's operands unrounded, but its gradients need them as multiplied."""
        arithmetic = self._arithmetic
        if not arithmetic.scalings or arithmetic.scaled_products == "all" or min(a.ndim, b.ndim) < 2:
            return a, b
        weights = [x.untyped_storage() in self._weights for x in (a, b)]
        if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
            if sum(weights) == 1 and not self.exempts():
                if len(self._forwards) >= _MOST_PRODUCTS:
                    del self._forwards[next(iter(self._forwards))]
                by_columns = tuple(x.stride() == (1, len(x)) for x in (a, b))
                self._forwards[torch.autograd._get_sequence_nr() - 1] = _Forward(
                    weights.index(True), by_columns
                )
            return a, b
        node = torch._C._current_autograd_node()
        if not (forward := node and self._forwards.get(node._sequence_nr())):
            return a, b
        saved = forward.weight if any(weights) else 1 - forward.weight
        # The saved operand is transposed on its own side, unless the whole product is transposed.
        operands, as_it_was = [a, b], forward.by_columns[1 - saved]
        at = 1 - saved if as_it_was else saved
        terms_last = (saved == 0) == as_it_was
        rounded = self._rounded(operands[at] if terms_last else operands[at].mT, any(weights))
        operands[at] = rounded if terms_last else rounded.mT
        return operands[0], operands[1]

    @default_flags
    def _rounded(self, x: Tensor, is_weight: bool) -> Tensor:
        arithmetic, side = self._arithmetic, int(is_weight)
        format, how = (arithmetic.activations, arithmetic.weights)[side], arithmetic.for_operand(side)
        if not format:
            return x
        if isinstance(format, Scaling):
            values = round_scaled(array_of(x), format, how, arithmetic.scale_rounding, arithmetic.seed)
        else:
            values = round_array(array_of(x), how, arithmetic.seed)
        return torch.from_numpy(values).to(x.dtype)
