"""Says why outputs differ, from the recorded numbers alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fakelowp.explaining.changes import Changes, applied, label
from fakelowp.explaining.evidence import Run
from fakelowp.explaining.patterns import describe
from fakelowp.explaining.search import ChangeSearch
from fakelowp.explaining.wording import in_words
from fakelowp.graph import Graph
from fakelowp.profiles import Profile

__all__ = ["Explanation", "Run", "explain"]

_MATCHES_IN_A_SENTENCE = 6


@dataclass(frozen=True)
class Explanation:
    sentence: str
    base: Profile
    profiles: Mapping[str, Profile] = field(default_factory=dict)  # of each match, the most general first
    patterns: Sequence[str] = ()
    tried: int = 0
    complete: bool = True  # False if the search ended before all was tried

    @property
    def matches(self) -> list[str]:
        return list(self.profiles)


def explain(
    graph: Graph, runs: Sequence[Run], base: Profile, seconds: float, thorough: bool = True
) -> Explanation:
    """`runs[0]` is the failing case, and the rest are further runs of the device. `seconds` is CPU time."""
    search = ChangeSearch(graph, runs, base, seconds, thorough)
    if search.fits(()):
        sentence = f"The emulator gives these outputs under {base.name} as it stands."
        return Explanation(sentence, base, {f"profile={base.name}": base}, tried=1)
    matches = search.smallest()
    patterns = [] if matches else describe(search.sample, search.runner.program(base), base.format, thorough)
    sentence = _matched(matches, search) if matches else _unmatched(patterns, search)
    profiles = {label(changes): applied(changes, base) for changes in matches}
    return Explanation(sentence, base, profiles, patterns, search.tried, search.complete)


def _matched(matches: list[Changes], search: ChangeSearch) -> str:
    further = f", here and on {len(search.runs) - 1} further inputs" if len(search.runs) > 1 else ""
    first, *others = matches
    sentence = f"{search.base.name} matches exactly if {in_words(first)} ({label(first)}){further}."
    if not others:
        return sentence
    listed = "; ".join(map(label, others[:_MATCHES_IN_A_SENTENCE]))
    unlisted = len(others) - _MATCHES_IN_A_SENTENCE
    return f"{sentence} These fit as well: {listed}{f'; and {unlisted} more' if unlisted > 0 else ''}."


def _unmatched(patterns: list[str], search: ChangeSearch) -> str:
    if search.complete:
        parts = [f"No change of one or two settings of {search.base.name} gives these outputs."]
        parts.append("That points to a fault in logic, or to arithmetic that is far from this profile.")
    else:
        parts = [f"None of the {search.tried:,} likeliest changes to {search.base.name} gives these outputs."]
    if closest := search.closest():
        changes, count = closest
        further = f"{count} of {len(search.sample) - 1} further inputs"
        parts.append(f"The closest, {label(changes)}, gives this case but only {further}.")
    if patterns:
        parts.append(f"Pattern: {'; '.join(patterns)}.")
    return " ".join(parts)
