"""A probe's answer, as a commented profile and as JSON."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fakelowp.probing.match_rates import MatchRate
from fakelowp.profiles import KNOBS, Profile
from fakelowp.profiles.formats import Format
from fakelowp.records import Trait, names_with

_WIDTH = 100


@dataclass(frozen=True)
class Report:
    """`trials` is by operator or net, and `subject` says what was run."""

    learnt: Profile
    trials: Mapping[str, MatchRate]
    subject: str

    @property
    def missed(self) -> list[str]:
        return [name for name, trial in self.trials.items() if trial.status == "not modelled"]

    @property
    def not_probed(self) -> list[str]:
        return [
            name
            for name in names_with(Trait.COMPUTES)
            if name not in self.trials or self.trials[name].status == "not run"
        ]

    @property
    def summary(self) -> str:
        exact = [name for name, trial in self.trials.items() if trial.status == "exact"]
        parts = [f"Probed with {self.subject}"]
        if exact:
            parts.append(f"Exact in {len(exact)} of {len(exact) + len(self.missed)} tests")
        if self.missed:
            parts.append(f"Not modelled: {'; '.join(self.missed)}")
        return ". ".join(parts) + "."

    @property
    def profile(self) -> Profile:
        """Only what matched on every fresh case counts as measured."""
        exact = [
            name
            for name in names_with(Trait.COMPUTES)
            if name in self.trials and self.trials[name].status == "exact"
        ]
        return replace(self.learnt, description=self.summary, known=dict.fromkeys(exact, "measured"))

    def to_toml(self) -> str:
        """The profile, under its test results, with each knob's meaning and each miss beside it."""
        lines = _comment(
            "Learnt by fakelowp probe from results alone, and then tested on fresh random cases. "
            "A match is a result with the same bits. Where an operator is marked NOT MODELLED, "
            "its knobs are only the closest that were found."
        )
        for name, trial in self.trials.items():
            lines += ["#", *_comment(_verdict(name, trial))]
            details = [*trial.notes, *([f"sizes: {', '.join(trial.sizes)}"] if trial.sizes else [])]
            lines += [line for detail in details for line in _comment(detail, "  ")]
        others = f"NOT PROBED, and so merely following the general knobs: {', '.join(self.not_probed)}"
        lines += ["#", *_comment(others), ""]
        for line in self.profile.to_toml().splitlines():
            key, operator = line.partition(" = ")[0], line.strip("[]").removeprefix("operators.")
            if operator in self.trials:
                line += f" # {_verdict(operator, self.trials[operator])}"
            lines.append(f"{line} # {KNOBS[key].meaning}" if key in KNOBS else line)
        return "\n".join(lines) + "\n"

    def knobs(self, operator: str = "") -> dict[str, Any]:
        """The general knobs, or those in which an operator departs from them."""
        knobs = self.learnt.operators.get(operator, {}) if operator else self.learnt.knobs
        return {
            name: str(knobs[name]) if isinstance(knobs[name], Format) else knobs[name]
            for name in KNOBS
            if name in knobs
        }

    def to_json(self) -> dict[str, Any]:
        tabled = {operator for _, operator in self.learnt.tables}
        operators = [
            {"op": name, "knobs": self.knobs(name), "table": name in tabled, **trial.to_json()}
            for name, trial in self.trials.items()
        ]
        return {
            "knobs": self.knobs(),
            "operators": operators,
            "not_modelled": self.missed,
            "not_probed": self.not_probed,
        }


def _verdict(name: str, trial: MatchRate) -> str:
    status = trial.status if trial.status == "exact" else trial.status.upper()
    return f"{name}: {status}" + (
        f", {trial.rate} of {trial.results:,} results match" if trial.results else ""
    )


def _comment(text: str, indent: str = "") -> list[str]:
    """A backend's message may hold characters that TOML allows in no comment."""
    plain = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(plain, _WIDTH, initial_indent=f"# {indent}", subsequent_indent=f"# {indent}{indent}")
