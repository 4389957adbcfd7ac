"""Finds the fewest changes to a profile under which the emulator gives the recorded outputs."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

from fakelowp.errors import Error
from fakelowp.explaining.changes import Change, Changes, applied, go_together, other_profiles, single_changes
from fakelowp.explaining.evidence import Program, Run, Runner, count_reproduced, progress, reproduces
from fakelowp.graph import Graph
from fakelowp.profiles import Profile

_RUNS_TO_RANK_BY = 8
_LEADS = 4
_CLOSEST_TO_WEIGH = 4
# A sweep names a cause by the single changes that fit its shrunk case, so those get more time.
_SHRUNK_ELEMENTS = 4096
_ROUNDS_OF_SINGLES = 2
_EXTRA_SECONDS_FOR_SINGLES = 30


class ChangeSearch:
    """`runs[0]` is the failing case. A match must reproduce every run.

    Unless it is `thorough`, it tries only the pairs in which one change helps by itself.
    """

    def __init__(
        self, graph: Graph, runs: Sequence[Run], base: Profile, seconds: float, thorough: bool
    ) -> None:
        self.base, self.runs = base, runs
        self.runner = Runner(graph, runs[0].feeds, base)
        self.sample = runs[: self.runner.affordable]
        self.tried = 0
        self.complete = True
        self._thorough = thorough
        self._operators = sorted({node.op for node in graph.nodes})
        self._deadline = time.process_time() + seconds
        is_shrunk = (
            sum(array.size for array in (*runs[0].feeds.values(), *graph.constants.values()))
            <= _SHRUNK_ELEMENTS
        )
        self._extra_seconds = _EXTRA_SECONDS_FOR_SINGLES if is_shrunk and not thorough else 0
        self._hardest_first = list(runs[1:])
        self._fitting_the_case: list[Changes] = []

    def fits(self, changes: Changes) -> bool:
        self.tried += 1
        profile = applied(changes, self.base)
        program = self.runner.program(profile)
        if not reproduces(program, self.runs[0]):
            return False
        for position, run in enumerate(self._hardest_first):
            if not reproduces(program, run):
                self._hardest_first.insert(0, self._hardest_first.pop(position))
                if len(changes) == 1 and changes[0].usual:
                    self._fitting_the_case.append(changes)
                return False
        return reproduces(self.runner.program(profile, emulated=True), self.runs[0])

    def smallest(self) -> list[Changes]:
        """All that fit in the first round in which any does."""
        for number, candidates in enumerate(self._rounds()):
            extra = self._extra_seconds if number < _ROUNDS_OF_SINGLES else 0
            matches = [changes for changes in self._in_time(candidates, extra) if self.fits(changes)]
            if matches or not self.complete:
                return matches
        return []

    def closest(self) -> tuple[Changes, int] | None:
        """A single change that reproduces the case and most other runs, and more than the base does."""
        best = None
        most = max(count_reproduced(self._program(()), self.sample[1:]), len(self.sample) * 4 // 5)
        for changes in self._fitting_the_case[:_CLOSEST_TO_WEIGH]:
            if (count := count_reproduced(self._program(changes), self.sample[1:])) > most:
                best, most = changes, count
        return (best, most) if best else None

    def _program(self, changes: Changes) -> Program:
        return self.runner.program(applied(changes, self.base))

    def _in_time(self, candidates: Iterable[Changes], extra_seconds: float = 0) -> Iterator[Changes]:
        for changes in candidates:
            if time.process_time() > self._deadline + extra_seconds:
                self.complete = False
                return
            yield changes

    def _rounds(self) -> Iterator[Iterable[Changes]]:
        knobs = single_changes(self.runner.graph, self.runs[0].feeds, self.base)
        profiles = other_profiles(self.base)
        effective = [change for change in knobs if self._alters((), change)]
        # Sizes come last, since a whole range of them may fit.
        effective.sort(key=lambda change: (not change.usual, change.value.isdecimal()))
        yield [(change,) for change in effective]
        yield [(change,) for change in profiles]

        leads = self._most_promising([change for change in (*effective, *profiles) if change.usual])
        pairs = [pair for pair in combinations(knobs, 2) if go_together(*pair)]
        pairs += [(profile, change) for profile in profiles for change in knobs]
        likely = list(dict.fromkeys(pair for lead in leads for pair in pairs if lead in pair))
        # A pair that starts from another profile is a larger change than two knobs.
        knob_pairs = [pair for pair in likely if pair[0].name != "profile"]
        usual = [pair for pair in pairs if pair[0].usual and pair[1].usual]
        rounds = [knob_pairs, likely]
        if self._thorough:
            rounds[0] = knob_pairs + [pair for pair in usual if pair[0].name != "profile"]
            rounds[1:] = likely + usual, [pair for pair in pairs if pair[0].usual or pair[1].usual]
        seen: set[Changes] = set()
        for chosen in rounds:
            yield filter(self._both_alter, [pair for pair in dict.fromkeys(chosen) if pair not in seen])
            seen.update(chosen)
        self.complete &= self._thorough

    def _most_promising(self, changes: list[Change]) -> list[Change]:
        """The changes that move the most elements toward their recorded values."""
        runs = self.runs[:_RUNS_TO_RANK_BY]
        unchanged = self._program(())
        starts = [unchanged(run.feeds) for run in runs]
        scores = {}
        for (change,) in self._in_time((change,) for change in changes):
            program = self._program((change,))
            scores[change] = sum(
                progress(start, program(run.feeds), run.outputs)
                for start, run in zip(starts, runs, strict=True)
            )
        ranked = sorted((change for change in scores if scores[change] > 0), key=lambda each: -scores[each])
        knobs = [change for change in ranked if change.name != "profile"]
        return knobs[:_LEADS] + [change for change in ranked if change.name == "profile"][:1]

    def _both_alter(self, pair: Changes) -> bool:
        return self._alters((), pair[0]) and self._alters(pair[:1], pair[1])

    def _alters(self, earlier: Changes, change: Change) -> bool:
        """False if the change only restates what the profile says for these operators."""
        before = applied(earlier, self.base)
        after = change.applied_to(before)
        if (before.rewrites, before.tables) != (after.rewrites, after.tables):
            return True
        try:
            return any(before.arithmetic(each) != after.arithmetic(each) for each in self._operators)
        except Error:  # impossible alone, such as a tensor core with no block
            return True
