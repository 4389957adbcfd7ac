"""Runs a plan to its end, from wherever it stopped: replay, search, shrink, conclude."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Protocol

from fakelowp import __version__
from fakelowp.sweeps.builds import changes, shared_code
from fakelowp.sweeps.known import Known, marked
from fakelowp.sweeps.plan import Cell, SweepPlan
from fakelowp.sweeps.records import FIXED, FLAKY, STILL_FAILING, Cause, Night, Tally
from fakelowp.sweeps.shelf import Shelf
from fakelowp.sweeps.store import Store
from fakelowp.sweeps.tasks import Diagnose, ExampleSearch, Outcome, Replay, Setup
from fakelowp.sweeps.triage import grouped, joined, same_cause
from fakelowp.sweeps.workers import Workers, spread

SHARD = 25


class Progress(Protocol):
    def begin(self, phase: str, total: float, done: float = 0) -> None: ...

    def update(self, done: float, remark: str = "") -> None: ...

    def say(self, message: str) -> None: ...


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S")


class NightRun:
    """The caller locks the plan with `Store.lock`, so that two runs of it cannot overlap."""

    def __init__(self, plan: SweepPlan, store: Store, workers: Workers | None, progress: Progress) -> None:
        self._plan, self._store, self._workers, self._progress = plan, store, workers, progress
        self._shelf = Shelf(store)
        code = shared_code(plan.libraries)
        self._setups = {cell.name: Setup(cell.pair, plan.libraries, code) for cell in plan.cells}
        key, build = plan.key, plan.build
        with store.transaction():
            earlier = [(number, night) for number, night in store.nights().items() if night.key == key]
            last_number, last = earlier[-1] if earlier else (0, None)
            if last and not last.finished and last.build == build:
                self.number, self._night = last_number, last
            else:
                if last and not last.finished:
                    changed = ", ".join(changes(last.build, build))
                    progress.say(
                        f"night {last_number} is not resumed, since {changed} changed; starting anew"
                    )
                    self._abandon(last_number)
                next_seed = last.seed + bool(last.finished) if last else 0
                seed = next_seed if plan.seed is None else plan.seed
                self._night = Night(key, seed, _now(), __version__, build=build)
                self.number = store.save_night(self._night)
                for cell in plan.cells:  # so that one which is never reached is seen not to be
                    store.add_tally(self.number, cell.name, cell.operator, Tally())
            self._open = store.causes(stage="open")
            self._order = self._least_tested_first([number for number, _ in earlier if number != self.number])
            self._tallies_so_far = list(store.tallies(self.number).values())
        self.resumed = sum(tally.examples for tally in self._tallies_so_far)

    def _abandon(self, number: int) -> None:
        """Leaves the failures that the night had found open, to be replayed on the new build."""
        store = self._store
        for row in store.causes(number):
            store.remove_cause(row.id)
            if row.cause.first_night == number and not store.is_done(number, f"lead {row.id}"):
                store.add_cause(number, "open", row.cause)
        store.forget_tasks(number)

    def _least_tested_first(self, nights: Sequence[int]) -> list[Cell]:
        """So that nights which are too short for every cell do not all miss the same ones."""
        counts: Counter[tuple[str, str]] = Counter()
        for number in nights if self._plan.seconds else ():
            counts.update({cell: tally.examples for cell, tally in self._store.tallies(number).items()})
        return sorted(self._plan.cells, key=lambda cell: (counts[cell.name, cell.operator], cell.operator))

    def run(self) -> list[Cause]:
        """Everything but the conclusion. Returns the causes that were found or replayed."""
        self._investigate("Replaying", self._replays())
        self._search()
        leads = self._store.causes(self.number, "lead")
        self._investigate(
            "Shrinking",
            [Diagnose(self._setups[row.cause.pair], f"lead {row.id}", row.cause) for row in leads],
        )
        return self._causes()

    def _causes(self) -> list[Cause]:
        return grouped(row.cause for row in self._store.causes(self.number, "found"))

    def _replays(self) -> list[Replay]:
        swept = {(cell.name, cell.operator) for cell in self._plan.cells}
        tasks = []
        for row in self._open:
            cause, name = row.cause, f"replay {row.id}"
            if swept.isdisjoint((cause.pair, each) for each in (cause.culprit, cause.example.operator)):
                continue
            cause = replace(cause, found_in={}, status=FLAKY if cause.status == FLAKY else STILL_FAILING)
            setup, dump = self._setups[cause.pair], self._shelf.read(cause)
            tasks.append(Replay(setup, name, cause if dump else replace(cause, dump=""), dump, self.number))
        return tasks

    def _investigate(self, phase: str, tasks: Iterable[Replay | Diagnose]) -> None:
        remaining = [task for task in tasks if not self._store.is_done(self.number, task.name)]
        if remaining:
            self._progress.begin(phase, len(remaining))
        for done, (task, outcome) in enumerate(spread(remaining, self._workers), 1):
            if not outcome.sightings:  # not marked as done, so that the old cause stays open
                self._progress.say(f"an earlier failure stands, since {task} was unsupported or inconclusive")
                continue
            with self._store.transaction():
                self._store.mark_done(self.number, task.name)
                for cause, dump in outcome.sightings:
                    kept = self._shelf.put(self.number, cause, dump) if dump else cause
                    self._store.add_cause(self.number, "found", kept)
            self._shelf.tidy(self._plan.max_disk)
            self._progress.update(done)

    def _search(self) -> None:
        plan, examples = self._plan, self.resumed
        failed = sum(tally.failed for tally in self._tallies_so_far)
        began = time.monotonic() - self._night.seconds
        if plan.examples:
            self._progress.begin("Sweeping", plan.examples, examples)
        else:
            self._progress.begin("Sweeping", plan.seconds or math.inf, self._night.seconds)
        for task, outcome in spread(self._shards(began + (plan.seconds or math.inf)), self._workers):
            self._night = replace(self._night, seconds=time.monotonic() - began)
            self._record_shard(task, outcome)
            examples, failed = examples + outcome.tally.examples, failed + outcome.tally.failed
            remark = f"{examples:,} examples, {failed:,} failed"
            self._progress.update(examples if plan.examples else self._night.seconds, remark)

    def _shards(self, deadline: float) -> Iterator[ExampleSearch]:
        """Every cell gets a shard before any gets another, so that a time limit is shared evenly."""
        number, seed, cells = self.number, self._night.seed, self._order
        for start in range(0, max(cell.examples for cell in cells), SHARD):
            for cell in cells:
                name = f"examples from {start} of {cell.operator} on {cell.name}"
                if start >= cell.examples or self._store.is_done(number, name):
                    continue
                seconds = deadline - time.monotonic()
                if seconds <= 0:
                    return
                indices = range(start, min(start + SHARD, cell.examples))
                yield ExampleSearch(
                    self._setups[cell.name], name, cell.name, cell.operator, number, seed, indices, seconds
                )

    def _record_shard(self, task: ExampleSearch, outcome: Outcome) -> None:
        store, wrote_a_dump = self._store, False
        with store.transaction():
            store.mark_done(self.number, task.name)
            store.add_tally(self.number, task.pair, task.operator, outcome.tally)
            store.save_night(self._night, self.number)
            leads = store.causes(self.number, "lead") if outcome.sightings else []
            for lead, dump in outcome.sightings:
                best: Cause = lead
                for row in leads:
                    if same_cause(row.cause, lead):
                        store.remove_cause(row.id)
                        best = joined(row.cause, lead)
                if best.example == lead.example and dump:
                    best, wrote_a_dump = self._shelf.put(self.number, best, dump), True
                store.add_cause(self.number, "lead", best)
        if wrote_a_dump:
            self._shelf.tidy(self._plan.max_disk)

    def conclude(self, known: Sequence[Known]) -> None:
        store = self._store
        with store.transaction():
            for row in store.causes(stage="open"):
                if store.is_done(self.number, f"replay {row.id}"):
                    store.close_cause(row.id)
            causes = [marked(cause, known) for cause in self._causes()]
            for row in store.causes(self.number):
                store.remove_cause(row.id)
            for cause in causes:
                store.add_cause(self.number, "closed" if cause.status == FIXED else "open", cause)
            store.forget_tasks(self.number)
            store.save_night(replace(self._night, finished=_now()), self.number)
        self._shelf.forget_old_nights(self.number, self._plan.max_disk)
        self._shelf.tidy(self._plan.max_disk)
