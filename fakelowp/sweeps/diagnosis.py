"""From a failing example to a small one, and to the signs by which its cause is known again."""

from dataclasses import replace

from fakelowp.checking import Result, Verdict, localise
from fakelowp.dumps import Dump
from fakelowp.errors import Error
from fakelowp.graph import Tensors
from fakelowp.strategies import Case
from fakelowp.strategies.catalogue import build
from fakelowp.strategies.shrinking import shrink
from fakelowp.sweeps.drawing import Examples
from fakelowp.sweeps.symptoms import LARGE_ERROR, LAST_BITS, symptom

# Limits count tries, so that every machine ends at the same case. The time is for a slow compiler.
_SECONDS = 120
_TRIES = 400
_TRIES_ON_A_REAL_BACKEND = 80
_TRIES_BY_VERDICT = {Verdict.CRASH: 30, Verdict.HANG: 4}
_ORDINARY_DRAWS = 4
_MOST_SETTINGS = 3


def culprit_of(finding: Result) -> str:
    return "+".join(dict.fromkeys(node.op for node in finding.graph.nodes))


def shrunk(examples: Examples, case: Case, finding: Result) -> tuple[Case, Result]:
    """A smaller case with the same symptom, so that one fault cannot slip into another."""
    smallest = finding
    local = localise(finding) if len(finding.graph.nodes) > 1 else finding
    wanted = {symptom(finding), symptom(local)}
    if LAST_BITS in wanted:  # the same error looks large once the larger values beside it are gone
        wanted.add(LARGE_ERROR)

    def fails(candidate: Case) -> bool:
        nonlocal smallest
        result = examples.examine(candidate)
        if result and result.failed and symptom(result) in wanted:
            smallest = result
        return smallest is result

    def results(candidate: Case) -> Tensors:
        try:
            return examples.bench.against.compile(candidate.graph)(candidate.feeds)
        except Error:
            return {}

    tries = _TRIES_ON_A_REAL_BACKEND if examples.bench.is_real else _TRIES
    case = shrink(case, fails, results, _TRIES_BY_VERDICT.get(finding.verdict, tries), _SECONDS)
    return case, smallest


def settings_of(dump: Dump) -> list[str]:
    """Single settings that each explain it. Which pairs fit depends on how far the search got in its time."""
    return [match for match in dump.matches[:_MOST_SETTINGS] if match.count("=") == 1]


def signs_of(examples: Examples, case: Case, finding: Result, dump: Dump, seen: list[str]) -> list[str]:
    """The settings that each explain the failure. Failing that its symptoms, which any fault may share."""
    if settings := settings_of(dump):
        return settings
    signs = {*seen, symptom(finding)}
    if finding.verdict == Verdict.WRONG_ANSWER and LARGE_ERROR not in signs:
        # If these shapes go badly wrong on ordinary values too, special values are not the cause.
        for seed in range(_ORDINARY_DRAWS):
            choices = {**case.blueprint.choices, "regime": "ordinary", "seed": seed}
            result = examples.examine(build(replace(case.blueprint, choices=choices, arrays={})))
            if not (result and result.failed and symptom(result) == LARGE_ERROR):
                return sorted(signs)
        signs.add(LARGE_ERROR)
    return sorted(signs)
