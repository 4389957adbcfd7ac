"""The emulator's compiled graph, which repeats a recording once it has met the same shapes twice."""

import threading
from dataclasses import dataclass, field

import numpy as np

from fakelowp.emulator.engine import EmulatorEngine
from fakelowp.emulator.tensors import Tensor
from fakelowp.errors import Error
from fakelowp.graph import Graph, Tensors
from fakelowp.graph.execution import Observer, execute
from fakelowp.graph.program import REMEMBERED_KINDS, Kinds, PlannedProgram
from fakelowp.kernels.recording import Recording, Stale, recording
from fakelowp.profiles import Profile

# A recording keeps every intermediate, and copies the feeds and results. With larger tensors than these,
# that costs more than the Python that it saves.
_BYTES_A_NODE, _MOST_BYTES = 2**20, 2**27


@dataclass
class _Replay:
    recorded: Recording
    feeds: list[np.ndarray]
    results: dict[str, tuple[np.ndarray, np.dtype | None]] = field(default_factory=dict)

    @np.errstate(all="ignore")
    def __call__(self, arrays: list[np.ndarray]) -> Tensors:
        for buffer, array in zip(self.feeds, arrays, strict=True):
            buffer[...] = array
        for action in self.recorded.actions:
            action()
        return self.outputs()

    def outputs(self) -> Tensors:
        return {name: np.array(array, dtype, order="C") for name, (array, dtype) in self.results.items()}


class ReplayingProgram(PlannedProgram):
    def __init__(self, graph: Graph, profile: Profile, bytes_a_node: int = _BYTES_A_NODE) -> None:
        super().__init__(graph, profile, EmulatorEngine())
        self._bytes_a_node = bytes_a_node
        self._calls: dict[Kinds, int] = {}
        self._replays: dict[Kinds, _Replay] = {}
        self._buffers = threading.Lock()

    def run(self, kinds: Kinds, arrays: list[np.ndarray], observer: Observer | None) -> Tensors:
        # A custom operator has state, and a second thread cannot share the buffers.
        if observer or self.is_custom or not self._buffers.acquire(blocking=False):
            return super().run(kinds, arrays, observer)
        try:
            outputs = self._replayed(kinds, arrays)
        finally:
            self._buffers.release()
        return super().run(kinds, arrays, None) if outputs is None else outputs

    def _replayed(self, kinds: Kinds, arrays: list[np.ndarray]) -> Tensors | None:
        if replay := self._replays.get(kinds):
            try:
                return replay(arrays)
            except (Stale, Error, ValueError, IndexError):  # a plain run will name any fault
                del self._replays[kinds]
                return None
        if len(self._calls) >= REMEMBERED_KINDS:
            self._calls.clear()
        calls = self._calls[kinds] = self._calls.get(kinds, 0) + 1
        # The first run prepares the weights. After a recording that did not last, wait twice as long.
        return self._record(kinds, arrays) if calls > 1 and calls.bit_count() == 1 else None

    @np.errstate(all="ignore")
    def _record(self, kinds: Kinds, arrays: list[np.ndarray]) -> Tensors | None:
        plan = self.plan_for(kinds)
        room = min(self._bytes_a_node * len(plan.steps), _MOST_BYTES)
        recorded = Recording(room, sum(array.nbytes for array in arrays))
        if recorded.size > room:
            return None
        replay = _Replay(recorded, [np.array(array, order="C") for array in arrays])
        feeds = dict(zip(self.graph.inputs, map(Tensor.of, replay.feeds), strict=True))
        with recording(recorded):
            for name, value in execute(plan, feeds, self.engine).items():
                replay.results[name] = value.buffer(), self.output_dtype(plan, name)
        if recorded.size <= room:
            others = sum(each.recorded.size for each in self._replays.values())
            if others + recorded.size > min(4 * room, _MOST_BYTES) or len(self._replays) >= REMEMBERED_KINDS:
                self._replays.clear()
                self._calls.clear()
            self._replays[kinds] = replay
        return replay.outputs()
