import os
import subprocess
import sys

import numpy as np
import pytest

import fakelowp
from fakelowp.backends import list_backends, load_backend, register_backend, registry
from fakelowp.backends.loading import is_safe_from_data
from fakelowp.graph.model import single_node
from fakelowp.profiles import load_profile
from tests.backends.faulty_backend import Faulty
from tests.checking.cases import Device, matmul


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("reference", "reference:nnpi"),
        ("Emulator:H100", "emulator:h100"),
        (" reference : half ", "reference:fp16"),
        ("reference,rounding=toward_zero", "reference:nnpi,rounding=toward_zero"),
        ("h100", "emulator:h100"),
        ("fp16,subnormals=flush", "emulator:fp16,subnormals=flush"),
        ("exact", "exact"),
    ],
)
def test_a_backends_name_loads_it_again(text, name):
    assert load_backend(text).name == load_backend(name).name == name


def test_objects_pass_through_and_strings_are_cached():
    backend = load_backend("reference:fp16")
    assert load_backend(backend) is backend is load_backend("reference:fp16")
    assert load_backend(load_profile("bf16")).name == "emulator:bf16"


def test_an_edited_profile_is_read_again(tmp_path):
    path = tmp_path / "my chip, v2.toml"
    feeds = {"x": np.float32([1 + 2**-12])}
    results = []
    for rounding in ("up", "down"):
        path.write_text(f'base = "fp16"\nrounding = "{rounding}"'.ljust(80))
        os.utime(path, (0, 0))
        results.append(load_backend(f"reference:{path}").compile(single_node("Abs", feeds))(feeds)["y"][0])
    assert results == [1 + 2**-10, 1]
    assert load_backend(path).name == f"emulator:{path}"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("onnxrutime", "unknown backend 'onnxrutime'; did you mean 'onnxruntime'"),
        ("", "unknown backend ''"),
        ("emulater:chip.toml", "did you mean 'emulator'"),
        ("emulator:", "no profile after its colon"),
        ("emulator:h101", "did you mean 'h100'"),
        ("emulator:missing.toml", "cannot read missing.toml"),
        ("exact:fp16", "takes no profile"),
        ("exact,format=fp16", "unknown option 'format'"),
        ("exact,timeout=soon", "number of seconds"),
        ("exact,timeout=0", "number of seconds"),
        ("exact,isolate=maybe", "true or false"),
        ("reference,isolate=false,timeout=1", "timeout needs a worker"),
        ("reference,flush", "name=value"),
        (Faulty, "an object with `name`"),
        (None, "a backend must be a string"),
    ],
)
def test_bad_backends_are_refused_with_the_cause(given, message):
    with pytest.raises(fakelowp.Error, match=message):
        load_backend(given)


def test_a_missing_extra_gets_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tvm", None)
    with pytest.raises(fakelowp.Error, match=r'pip install apache-tvm.*pip install "\.\[tvm\]"'):
        load_backend("tvm,timeout=11")
    assert not next(each for each in list_backends() if each.name == "tvm").usable


def test_a_missing_or_wrong_second_interpreter_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("FAKELOWP_LEGACY_PYTHON", str(tmp_path / "python"))
    with pytest.raises(fakelowp.Error, match="scripts/legacy-env"):
        load_backend("caffe2")
    monkeypatch.setenv("FAKELOWP_LEGACY_PYTHON", sys.executable)
    with pytest.raises(fakelowp.Error, match="No module named 'mxnet'") as caught:
        load_backend("mxnet")
    assert type(caught.value) is fakelowp.Error


def test_listing_imports_no_runtime():
    code = "import sys, fakelowp.backends as b; b.list_backends(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "tvm", "iree.compiler", "iree.runtime", "onnxruntime", "onnx"} & set(modules)


def test_registered_backends_get_their_options(monkeypatch):
    def factory(lanes, profile=""):
        backend = Faulty()
        backend.versions = {"lanes": lanes, "profile": profile}
        return backend

    monkeypatch.setattr(registry, "_registered", {})
    register_backend("Mine", factory)
    assert load_backend("mine:fast,LANES=4").versions == {"lanes": "4", "profile": "fast"}
    for text, message in [
        ("mine,lane=4", "did you mean 'lanes'"),
        ("mine", "incomplete.*lanes"),
        ("mine,lanes=4,isolate=true", "registered from Python"),
    ]:
        with pytest.raises(fakelowp.Error, match=message):
            load_backend(text)
    for name in ("MINE", "tvm", "a,b"):
        with pytest.raises(fakelowp.Error, match=name):
            register_backend(name, factory)


def test_strings_that_pick_code_are_recognised(faulty_plug_in):
    picking = (
        "faulty",
        "tvm,fallback=faulty",
        "mxnet,library=x",
        "onnxifi, LIBRARY = x",
        "emulator:a.toml",
        "mine",
    )
    assert not any(map(is_safe_from_data, picking))
    assert all(map(is_safe_from_data, ["tvm,format=fp16", "tvm,fallback=reference:nnpi", "exact"]))


def test_an_unknown_backend_is_told_how_to_become_known():
    with pytest.raises(fakelowp.Error, match=r"entry point in the group fakelowp\.backends"):
        load_backend("mycc.py")


def test_a_plug_in_that_does_not_import_is_named(faulty_plug_in):
    with pytest.raises(fakelowp.Error, match=r"cannot load the backend broken.*no_such_module"):
        load_backend("broken")


@pytest.mark.parametrize("isolate", ["true", "false"])
def test_a_plug_ins_first_mistakes_are_named(faulty_plug_in, isolate):
    with pytest.raises(fakelowp.Error, match="cannot load the backend absent: RuntimeError: no device found"):
        load_backend(f"absent,isolate={isolate}")
    with pytest.raises(fakelowp.Error, match="gave a list, not a dict of arrays"):
        fakelowp.run(*matmul(), f"positional,isolate={isolate}")


def test_versions_that_a_dump_could_not_record_are_refused_at_once():
    device = Device()
    device.versions = "1.2"
    with pytest.raises(fakelowp.Error, match="must be a dict"):
        load_backend(device)
