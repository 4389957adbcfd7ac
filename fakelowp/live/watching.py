"""`watch=True`: gives each node to `scan`'s diagnosis, and groups the events by place."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fakelowp.float_flags import default_flags
from fakelowp.live.aten import Overload, tensors_in
from fakelowp.live.loss_scales import LossScales
from fakelowp.live.mode import EmulatingMode
from fakelowp.live.nodes import NodeCall, array_of
from fakelowp.live.places import Place, Places
from fakelowp.printing import one_line
from fakelowp.profiles import Profile
from fakelowp.scanning.events import Diagnosis, Event
from fakelowp.scanning.stepping import Stepper
from fakelowp.scanning.trial import RESULT, Trial

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_MOST_STEPPERS = 256
_HARMLESS = 0.01  # what follows is linear in a gradient, so such an error in one stays small


@dataclass(frozen=True)
class LiveFinding:
    """One kind of event at one place, with the figures of the worst of its `count` occurrences."""

    event: str
    op: str
    call: str  # ATen's name
    module: str
    source: str  # of the forward call, also for an event in its backward
    backward: bool
    step: str
    magnitude: float
    detail: str
    own_error: float
    count: int = 1
    loss_scales: tuple[float, float] | None = None

    @property
    def is_of_range(self) -> bool:
        return self.backward and self.event in ("underflow", "overflow")

    def __str__(self) -> str:
        where = f"{' in the backward' * self.backward} at {self.op}{f' in {self.module}' * bool(self.module)}"
        text = f"{self.event}{where} ({self.source}), step {self.step}: {self.detail}"
        text += f". It happened {self.count:,} times" * (self.count > 1)
        if self.loss_scales:
            low, high = (round(math.log2(each)) for each in self.loss_scales)
            text += f". Every gradient fits if the loss is multiplied by 2**{low} to 2**{high}"
        elif self.is_of_range:
            text += ". No loss scale fits every gradient"
        return one_line(text)


class _Autograd(TorchFunctionMode):
    """Leaves the forward's places on autograd's nodes, and follows gradients from where they start."""

    def __init__(self, places: Places, scales: LossScales) -> None:
        self._places, self._scales = places, scales

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BACKWARDS:
            with ExitStack() as stack:
                stack.callback(self._scales.stop)
                for root in tree_leaves(args[:1]):
                    if isinstance(root, Tensor) and root.requires_grad:
                        stack.enter_context(root.register_hook(self._scales.start))
                return func(*args, **kwargs or {})
        results = func(*args, **kwargs or {})
        nodes, place = [each.grad_fn for each in tensors_in(results)], None
        while nodes:
            if (node := nodes.pop()) and Place not in node.metadata:
                node.metadata[Place] = place = place or self._places.here()
                nodes += [each for each, _ in node.next_functions]
        return results


class WatchingMode(EmulatingMode):
    def __init__(self, profile: Profile, falls_back: bool) -> None:
        super().__init__(profile, falls_back)
        self._places, self._scales = Places(), LossScales(profile)
        self._found: dict[tuple[Any, ...], LiveFinding] = {}
        self._steppers: dict[tuple[Any, ...], Stepper] = {}
        self._is_inside = False

    @property
    def findings(self) -> list[LiveFinding]:
        found = sorted(self._found.values(), key=lambda each: -round(min(each.own_error, 1), 1))
        return [replace(each, loss_scales=self._scales.range) if each.is_of_range else each for each in found]

    @contextmanager
    def active(self) -> Iterator[None]:
        with super().active(), _Autograd(self._places, self._scales):
            yield

    def call(self, func: Any, overload: Overload, args: Any, kwargs: Any) -> Any:
        if self._is_inside or not (wide := self._scales.widened(overload, args, kwargs)):
            return super().call(func, overload, args, kwargs)
        self._is_inside = True
        try:
            results = super().call(func, overload, args, kwargs)
        finally:
            self._is_inside = False
        self._scales.follow(func, overload, wide, results)
        return results

    def ran(self, call: NodeCall, program: Any, results: list[Tensor]) -> None:
        if not program.is_narrow:
            return
        feeds = {f"x{at}": array_of(x) for at, x in enumerate(call.inputs) if isinstance(x, Tensor)}
        with default_flags, np.errstate(all="ignore"):
            stepper = self._stepper(call, program.profile)
            live = stepper.start(feeds)
            for node in stepper.nodes:
                trial = Trial(stepper, node, live)
                if (event := Diagnosis(trial).event() or _nan(trial)) and not event.minor:
                    self._add(call.op, event, trial.error)
                live |= trial.got

    def _stepper(self, call: NodeCall, profile: Profile) -> Stepper:
        others = [x.dtype if isinstance(x, Tensor) else repr(x) for x in call.inputs]
        key = call.op, call.dtype, call.out, call.results, id(profile), *call.attributes.items(), *others
        if key not in self._steppers:
            if len(self._steppers) >= _MOST_STEPPERS:
                self._steppers.clear()
            self._steppers[key] = Stepper(call.graph(call.op, {}), profile, None, "")
        return self._steppers[key]

    def _add(self, op: str, event: Event, error: float) -> None:
        node = torch._C._current_autograd_node()
        if node and event.kind == "underflow" and error < _HARMLESS:
            return
        place = (node and node.metadata.get(Place)) or self._places.here()
        call = str(self.calls[0].overloadpacket)
        new = LiveFinding(
            event.kind,
            op,
            call,
            place.module,
            place.source,
            bool(node),
            event.step,
            event.magnitude,
            event.detail,
            error,
        )
        if known := self._found.get(key := (event.kind, op, call, place, bool(node))):
            new = replace(max(known, new, key=lambda each: each.own_error), count=known.count + 1)
        self._found[key] = new


def _nan(trial: Trial) -> Event | None:
    """A NaN from inputs that have none. `scan` traces those back from the outputs, which we have not."""

    def has_nan(arrays: dict[str, np.ndarray]) -> bool:
        return any(np.isnan(x).any() for x in arrays.values())

    if has_nan(trial.got) and not has_nan(trial.inputs):
        return Event("nan", RESULT, 0.0, "gives NaN for inputs that have none")
    return None
