"""JUnit XML: a suite for each pair of backends, and a test for each operator."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from fakelowp.checking import Verdict
from fakelowp.printing import visible
from fakelowp.sweeps.records import FIXED, PASS, Tally
from fakelowp.sweeps.reports.wording import description, title, verdict_counts
from fakelowp.sweeps.summary import Failure, Summary


def _legal(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", visible(text))


def to_junit(summary: Summary) -> bytes:
    root = Element("testsuites", name="fakelowp sweep", time=f"{summary.night.seconds:.3f}")
    for pair, total in summary.pairs.items():
        suite = SubElement(
            root, "testsuite", name=_legal(pair), timestamp=summary.night.started.replace(" ", "T")
        )
        standing = [
            each for each in summary.failures if each.cause.pair == pair and each.cause.status != FIXED
        ]
        cells = {operator: tally for (name, operator), tally in summary.cells.items() if name == pair}
        for operator, tally in cells.items():
            case = SubElement(suite, "testcase", classname=_legal(pair), name=_legal(operator))
            failures = [each for each in standing if operator in _blamed(each, cells)]
            _add_result(case, tally, failures, total.is_futile or (pair, operator) in summary.refused)
    for element in (*root, root):
        for attribute, tag in {
            "tests": "testcase",
            "failures": "failure",
            "errors": "error",
            "skipped": "skipped",
        }.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return tostring(root, "utf-8", xml_declaration=True)


def _blamed(failure: Failure, operators: dict[str, Tally]) -> list[str]:
    cause = failure.cause
    return [*cause.found_in, cause.example.operator if cause.example.operator in operators else cause.culprit]


def _add_result(case: Element, tally: Tally, failures: list[Failure], futile: bool) -> None:
    """A known failure is skipped, as pytest reports an expected one."""
    alarms = [failure for failure in failures if failure.is_alarm]
    counts = verdict_counts(tally) or "no example ran"
    if failures:
        shown = alarms or failures
        wrong = any(failure.cause.verdict == Verdict.WRONG_ANSWER for failure in shown)
        message = "; ".join(
            f"{failure.cause.known and 'known, '}{failure.cause.status}: {title(failure)}"
            for failure in shown
        )
        result = SubElement(
            case, "skipped" if not alarms else "failure" if wrong else "error", message=_legal(message)
        )
        result.text = _legal("\n\n".join("\n".join(description(failure)) for failure in shown))
    elif tally.is_futile or not tally.count(PASS):
        SubElement(case, "error" if futile else "skipped", message=_legal(tally.refusal or counts))
    SubElement(case, "system-out").text = counts
