"""Reads a dump's folder, and nothing outside it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import NoneType
from typing import Any

import onnx
import tomli_w
from google.protobuf.message import DecodeError

from fakelowp.comparison import Criterion, parse_criterion
from fakelowp.comparison.criteria import claim_kind
from fakelowp.dumps.record import Dump, Side, Trials
from fakelowp.dumps.writing import MANIFEST, MODEL, STDERR, SUMMARY, VERSION, WEIGHTS
from fakelowp.errors import Error
from fakelowp.files import MAX_TOML_BYTES, check_version, decode_text, file_sha256, read_bytes
from fakelowp.frontends.onnx_model import from_onnx, recorded_opset
from fakelowp.frontends.tensor_files import read_tensors
from fakelowp.graph import Graph, Tensors
from fakelowp.profiles import Profile, profile_from_toml

_MAX_TEXT_BYTES = 4 * MAX_TOML_BYTES
_MAX_MODEL_BYTES = 2**31


def read_dump(path: Path) -> Dump:
    """`path` is the folder, or a file in it."""
    folder = dump_folder(path)
    manifest = _manifest(folder)
    check_version(manifest.get("version"), VERSION, f"the dump {folder}")
    try:
        return _assemble(folder, manifest)
    except Error as error:
        raise Error(f"the dump {folder} is damaged: {error}") from None


def dump_folder(path: Path) -> Path:
    try:
        folder = path.parent if path.is_file() else path
        if (folder / MANIFEST).exists():
            return folder
        if not path.exists():
            raise Error(f"there is no dump at {path}")
        inside = sorted(path.glob(f"[!.]*/{MANIFEST}"), key=lambda each: each.stat().st_mtime)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    hint = f"; the newest dump inside it is {inside[-1].parent}" if inside else ""
    raise Error(f"{path} is not a dump, which is a folder with a {MANIFEST}{hint}")


def _member(folder: Path, name: str) -> Path:
    path = folder / name
    if path.is_symlink():
        raise Error(f"{path} is a link, and a dump may not refer to anything outside its folder")
    return path


def _text(folder: Path, name: str) -> str:
    path = _member(folder, name)
    return decode_text(read_bytes(path, _MAX_TEXT_BYTES)) if path.exists() else ""


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(_text(folder, MANIFEST))
    except (ValueError, RecursionError) as error:
        raise Error(f"the dump {folder} is damaged: {MANIFEST} is not valid JSON: {error}") from None
    if not isinstance(manifest, dict):
        raise Error(f"the dump {folder} is damaged: {MANIFEST} does not hold an object")
    return manifest


def _field(table: Mapping[str, Any], key: str, *kinds: type) -> Any:
    if key not in table or type(table[key]) not in kinds:
        raise Error(f"{key!r} in {MANIFEST} is missing or of the wrong type")
    return table[key]


def _strings(table: Mapping[str, Any], key: str, kind: type) -> Any:
    found = _field(table, key, kind)
    if not all(isinstance(each, str) for each in (found.values() if kind is dict else found)):
        raise Error(f"{key!r} in {MANIFEST} must hold text")
    return found


def _assemble(folder: Path, manifest: dict[str, Any]) -> Dump:
    graph = _graph(folder, manifest)
    listed = _strings(manifest, "arrays", list)

    def arrays(stem: str) -> Tensors | None:
        return read_tensors(_member(folder, f"{stem}.npz")) if f"{stem}.npz" in listed else None

    feeds, actual, expected = arrays("inputs") or {}, arrays("actual"), arrays("expected")
    _require_names("inputs.npz", feeds, graph.inputs)
    for name, tensors in (("actual.npz", actual), ("expected.npz", expected)):
        if tensors is not None:
            _require_names(name, tensors, graph.outputs)
    return Dump(
        graph,
        feeds,
        _side(_field(manifest, "backend", dict)),
        _side(_field(manifest, "against", dict)),
        _criterion(_field(manifest, "criterion", dict)),
        _field(manifest, "verdict", str),
        _text(folder, SUMMARY),
        actual,
        expected,
        arrays("output-gradients"),
        _trials(arrays("trial-inputs"), arrays("trial-outputs"), graph, feeds),
        blames_against=_field(manifest, "blames_against", bool),
        stderr=_text(folder, STDERR),
        seed=_field(manifest, "seed", int, NoneType),
        figures=_field(manifest, "figures", dict),
        placement=_strings(manifest, "placement", dict),
        versions=_strings(manifest, "versions", dict),
        libraries=tuple(_strings(manifest, "libraries", list)),
        explanation=_field(manifest, "explanation", str),
        matches=tuple(_strings(manifest, "matches", list)),
    )


def _graph(folder: Path, manifest: dict[str, Any]) -> Graph:
    path, has_weights = _member(folder, MODEL), "weights_sha256" in manifest
    data = read_bytes(path, _MAX_MODEL_BYTES)
    if hashlib.sha256(data).hexdigest() != _field(manifest, "model_sha256", str):
        raise Error(f"{MODEL} is not the file that was written")
    if has_weights and file_sha256(_member(folder, WEIGHTS)) != manifest["weights_sha256"]:
        raise Error(f"{WEIGHTS} is not the file that was written")
    try:
        model = onnx.ModelProto.FromString(data)
        graph = replace(from_onnx(model, path if has_weights else None), opset=recorded_opset(model))
    except DecodeError as error:
        raise Error(f"{MODEL} is not an ONNX model: {error}") from None
    if any(source.name != WEIGHTS for source in graph.sources):
        raise Error(f"{MODEL} keeps weights in another file than {WEIGHTS}")
    return graph


def _require_names(file: str, tensors: Tensors, names: Any) -> None:
    if missing := [name for name in names if name not in tensors]:
        raise Error(f"{file} lacks {', '.join(map(repr, missing))}")


def _trials(inputs: Tensors | None, outputs: Tensors | None, graph: Graph, feeds: Tensors) -> Trials | None:
    if inputs is None or outputs is None:
        return None
    _require_names("trial-outputs.npz", outputs, graph.outputs)
    counts = {array.shape[:1] for array in (*inputs.values(), *outputs.values())}
    given = {**graph.constants, **feeds}
    fitting = all(name in given and array.shape[1:] == given[name].shape for name, array in inputs.items())
    if len(counts) != 1 or () in counts or not fitting:
        raise Error("the trials do not fit the graph")
    return Trials(inputs, outputs)


def _side(table: dict[str, Any], nested: bool = False) -> Side:
    fallback = None if nested else _field(table, "fallback", dict, NoneType)
    return Side(
        _field(table, "name", str),
        stored_profile(table),
        _strings(table, "versions", dict),
        None if fallback is None else _side(fallback, nested=True),
    )


def _criterion(table: dict[str, Any]) -> Criterion:
    """The name of a bound's profile may be a path, which is not ours to open."""
    name = _field(table, "name", str)
    if kind := claim_kind(name):
        return Criterion(kind, profile=stored_profile(table))
    return parse_criterion(name)


def stored_profile(table: dict[str, Any]) -> Profile | None:
    stored = _field(table, "profile", dict, NoneType)
    if stored is None:
        return None
    try:
        text = tomli_w.dumps(_field(stored, "settings", dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(f"a profile in {MANIFEST} is not valid: {error}") from None
    return profile_from_toml(text, _field(stored, "name", str))
