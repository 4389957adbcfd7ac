"""Swept cases as files, for a device that Python cannot call, and the verdict on what it leaves there."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fakelowp import __version__
from fakelowp.backends.builtin import Reference
from fakelowp.checking import Result, examine, make_dump
from fakelowp.checking.saved import result_files, saved_for
from fakelowp.comparison.criteria import Criterion, claim_kind
from fakelowp.dumps import write_dump
from fakelowp.dumps.folders import appearing_whole
from fakelowp.dumps.reading import stored_profile
from fakelowp.dumps.writing import profile_record
from fakelowp.errors import Error
from fakelowp.files import MAX_TOML_BYTES, check_version, decode_text, read_bytes
from fakelowp.frontends import load_model
from fakelowp.frontends.tensor_files import write_tensors
from fakelowp.graph import Tensors
from fakelowp.graph.export import save_onnx
from fakelowp.printing import to_json
from fakelowp.profiles import Profile, load_builtin
from fakelowp.profiles.formats import BF16, FP16, FP32
from fakelowp.strategies import case_at
from fakelowp.sweeps.c_header import c_header, words
from fakelowp.sweeps.diagnosis import settings_of
from fakelowp.sweeps.records import Cause, Example, Night, Tally
from fakelowp.sweeps.summary import Failure, Summary
from fakelowp.sweeps.symptoms import symptom
from fakelowp.sweeps.tasks import tally_of
from fakelowp.sweeps.triage import faults, grouped

VERSION = 1
MANIFEST, MODEL, DATA = "vectors.json", "model.onnx", "test_data_set_0"
_FOLDER = re.compile(r"(\w[\w.-]*?)(?:_(\d{1,9}))?")
_EASY_TO_EXPLAIN = 2**14  # elements


def write_vectors(
    out: Path, operators: Sequence[str], profile: Profile | None, examples: int, seed: int, format: str
) -> int:
    """The folder appears whole, and replaces nothing. Returns the number of cases."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise Error(f"{out} exists already, and results left there would be taken for new ones")
    reference = Reference(profile or load_builtin("fp16-acc32"))
    own = reference.profile.format
    listed, for_header = [], []
    with appearing_whole(out.absolute()) as scratch:
        for operator in operators:
            for index in range(examples):
                case = case_at(
                    operator, seed, index, format=own, dtype=(own if own in (FP16, BF16) else FP32).dtype
                )
                graph, name = case.graph, f"{operator}_{index:03}"
                outputs = reference.compile(graph)(case.feeds)
                save_onnx(graph, scratch / name / MODEL, {key: x.ndim for key, x in outputs.items()})
                _write_data(scratch / name / DATA, "input", case.feeds, ".pb")
                _write_data(scratch / name / DATA, "output", outputs, ".pb")
                if format == "hex":
                    for stem, tensors in (
                        ("input", case.feeds),
                        ("constant", graph.constants),
                        ("output", outputs),
                    ):
                        _write_data(scratch / name / DATA, stem, dict(tensors), ".hex")
                listed.append(name)
                for_header += [(f"{name}/{DATA}", case, outputs)] * (format == "c")
        if for_header:
            (scratch / "vectors.h").write_text(c_header(for_header), "utf-8")
        manifest = {
            "version": VERSION,
            "fakelowp": __version__,
            "seed": seed,
            "profile": profile_record(profile),
            "cases": listed,
        }
        (scratch / MANIFEST).write_text(to_json(manifest) + "\n", "utf-8")
    return len(listed)


def _write_data(folder: Path, stem: str, tensors: Tensors, suffix: str) -> None:
    for at, (name, array) in enumerate(tensors.items()):
        if suffix == ".pb":
            write_tensors(folder / f"{stem}_{at}.pb", {name: array})
        else:
            lines = [f"// {name}: {array.dtype}{list(array.shape)}", *words(array), ""]
            (folder / f"{stem}_{at}.hex").write_text("\n".join(lines), "utf-8")


def _manifest(folder: Path) -> tuple[Profile | None, list[str], int]:
    """The profile whose bits are expected, the cases and the seed."""
    if not (path := folder / MANIFEST).exists():
        return None, [], 0
    try:
        manifest = json.loads(decode_text(read_bytes(path, MAX_TOML_BYTES)))
        check_version(manifest["version"], VERSION, path)
        if not all(map(_FOLDER.fullmatch, manifest["cases"])):
            raise ValueError("a case is not named by a plain folder")
        return stored_profile(manifest), list(manifest["cases"]), int(manifest["seed"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise Error(f"{path} is damaged: {error}") from None


def is_case(folder: Path) -> bool:
    return (folder / MODEL).exists() and (folder / DATA).is_dir()


def judged_cases(
    folder: Path, against: str | None = None, criterion: str | None = None
) -> Iterator[tuple[Path, Result | str]]:
    """For each set of data in a folder of cases, or in one case, its verdict or why it has none."""
    profile, names, _ = _manifest(folder.absolute().parent if is_case(folder) else folder)
    found = (path.parent.name for path in sorted(folder.glob(f"*/{MODEL}")))
    cases = [folder] if is_case(folder) else [folder / name for name in names or found]
    if not cases:
        raise Error(f"{folder} holds no cases; `fakelowp vectors` writes them")
    criterion = "exact" if profile and criterion is None else criterion
    kind = claim_kind(criterion or "")
    other = against or (Reference(profile) if profile and not kind else "exact")
    chosen = Criterion(kind, profile=profile) if kind and ":" not in str(criterion) else criterion
    for case in cases:
        for data in sorted(case.glob("test_data_set_*")) or [case / DATA]:
            try:
                if not result_files(data, 0):
                    raise Error("there is no actual_0.pb, .npy or .hex")
                graph, feeds = load_model(case / MODEL, data if any(data.glob("input_*")) else {})
                saved = saved_for(graph.bound_to(feeds), data, criterion)
            except Error as error:
                yield data, str(error)
                continue
            yield data, examine(graph, feeds, saved, other, chosen)


def check_vectors(
    folder: Path, against: str | None, criterion: str | None
) -> tuple[Summary, dict[Path, str]]:
    """The verdicts, with one dump for each fault; and why some cases have no verdict."""
    cells: dict[tuple[str, str], Tally] = {}
    missing: dict[Path, str] = {}
    leads: dict[tuple[str, str], tuple[Example, Result]] = {}
    counts = Counter[tuple[str, str]]()
    pair, seed = str(folder), _manifest(folder)[2]
    for data, finding in judged_cases(folder, against, criterion):
        if isinstance(finding, str):
            missing[data] = finding
            continue
        parts = _FOLDER.fullmatch(data.absolute().parent.name)
        operator, index = (parts[1], int(parts[2] or 0)) if parts else (data.parent.name, 0)
        tensors = [*finding.feeds.values(), *finding.graph.constants.values()]
        cells[pair, operator] = cells.get((pair, operator), Tally()) + tally_of(finding, tensors, "saved")
        if finding.failed:
            size = sum(array.size for array in tensors)
            example = Example(len(finding.graph.nodes), size, operator, index, seed, finding.headline)
            key, lead = (operator, symptom(finding)), (example, finding)
            leads[key] = min(leads.get(key, lead), lead, key=lambda each: _evidence(*each))
            counts[key] += 1
    causes, dumps = [], {}
    for (operator, sign), (example, finding) in leads.items():
        dumps[example] = dump = make_dump(finding, seed)
        cause = Cause(
            pair,
            operator,
            str(finding.verdict),
            settings_of(dump) or [sign],
            example,
            {operator: counts[operator, sign]},
            0,
        )
        causes.append(replace(cause, symptom=sign, explanation=dump.explanation))
    failures = [Failure.of(group, write_dump(dumps[group[0].example])) for group in faults(grouped(causes))]
    return Summary(0, Night("", seed, "", __version__), cells, failures), missing


def _evidence(example: Example, finding: Result) -> tuple[bool, int]:
    """A saved case cannot be shrunk or run again, so the one with the most wrong elements tells the most."""
    return example.elements > _EASY_TO_EXPLAIN, -(
        finding.comparison.mismatches if finding.comparison is not None else 0
    )
