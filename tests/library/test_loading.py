import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import fakelowp
from fakelowp import library
from fakelowp.graph.custom import CUSTOM_OPERATORS
from fakelowp.library.native import abi
from tests.library.building import build_text

FORWARD = "int forward(flp_call *call) { return FLP_OK; }\n"


def registering(*definitions, result="FLP_OK"):
    calls = "".join(f"library->add_operator(&(flp_operator){{{each}}});" for each in definitions)
    return f"{FORWARD}FLP_LIBRARY(library) {{ {calls} return {result}; }}"


GOOD = '"Good", 1, 1, .cpu = {forward}'
BROKEN = {
    "lacks the symbol fakelowp_version": FORWARD,
    "lacks the symbol fakelowp_register": "int fakelowp_version(void) { return FLP_VERSION; }",
    "interface version 7, and this fakelowp has version 1": "int fakelowp_version(void) { return 7; }",
    "undefined symbol: absent": "void absent(void); void call(void) { absent(); }",
    "no device at slot 3": registering(GOOD, result='flp_fail(library, "no device at slot %d", 3)'),
    "'Good' is registered twice": registering(GOOD, GOOD),
    "registers no operator": registering(),
    "Idle has no forward": registering(GOOD, '"Idle", 1, 1'),
    "'' cannot name": registering("NULL, 1, 1, .cpu = {forward}"),
    "built-in operator": registering('"Relu", 1, 1, .cpu = {forward}'),
    "needs infer": registering('"Source", 0, 1, .cpu = {forward}'),
    "did you mean 'MatMul'": registering(f'{GOOD}, .baseline = "Matmul"'),
    "did you mean 'alpha'": registering(f'{GOOD}, .baseline = "Elu,alpah=1"'),
    "did you mean 'float16'": registering(f'{GOOD}, .dtypes = "flaot16"'),
    "cannot take 'seed'": registering(f'{GOOD}, .attributes = "seed"'),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_library_gets_a_message_and_registers_nothing(message, tmp_path):
    before = dict(CUSTOM_OPERATORS)
    with pytest.raises(fakelowp.Error, match=message) as raised:
        library.load(build_text(BROKEN[message], tmp_path / "broken.so"))
    assert "broken.so" in str(raised.value)
    assert before == CUSTOM_OPERATORS


def test_a_mended_library_loads(tmp_path):
    path = tmp_path / "a library é.so"
    with pytest.raises(fakelowp.Error):
        library.load(build_text(registering(GOOD, GOOD), path))
    assert list(library.load(build_text(registering(GOOD), path)).operators) == ["Good"]


def test_files_that_are_not_libraries(built, tmp_path):
    (tmp_path / "text.so").write_text("not a library\n" * 20)
    (tmp_path / "cut.so").write_bytes(built["gemm"].read_bytes()[:2000])
    reasons = {
        "missing.so": "no such file",
        ".": "not a file",
        "text.so": "invalid ELF",
        "cut.so": "truncated",
    }
    for name, reason in reasons.items():
        with pytest.raises(fakelowp.Error, match=reason):
            library.load(tmp_path / name)


def test_a_file_loads_once_and_a_copy_clashes(built, gemm, tmp_path, monkeypatch):
    monkeypatch.chdir(built["gemm"].parent)
    assert library.load("gemm.so") is gemm
    (tmp_path / "copy.so").write_bytes(built["gemm"].read_bytes())
    with pytest.raises(fakelowp.Error, match="'MyGemm' is registered twice"):
        library.load(tmp_path / "copy.so")
    assert gemm.MyGemm(*np.ones((2, 1, 1), np.float32)) == 1


def test_a_python_file_is_a_library(tmp_path):
    text = (
        'from fakelowp import library\nlibrary.register_operator("Twice", lambda call: call.inputs[0] * 2)\n'
    )
    (tmp_path / "broken.py").write_text(f"{text}oops\n")
    with pytest.raises(fakelowp.Error, match="at line 3: NameError"):
        library.load(tmp_path / "broken.py")
    (tmp_path / "sound.py").write_text(text)
    assert library.load(tmp_path / "sound.py").Twice(np.float32(4)) == 8


@pytest.mark.parametrize("with_dlpack", [False, True])
def test_the_header_the_binding_and_dlpack_agree_on_every_offset(with_dlpack, tmp_path):
    nested = {
        "device_type": "device",
        "device_id": "device",
        "code": "dtype",
        "bits": "dtype",
        "lanes": "dtype",
    }
    lines = [f'_Static_assert(FLP_VERSION == {abi.VERSION} && FLP_MAX_RANK == {abi.MAX_RANK}, "constants");']
    for kind in ("Tensor", "Attribute", "Call", "Kernel", "Operator", "Node", "Graph", "Backend", "Library"):
        structure, name = getattr(abi, f"C{kind}"), f"flp_{kind.lower()}"
        lines.append(f'_Static_assert(sizeof({name}) == {ctypes.sizeof(structure)}, "{name}");')
        for field, _ in structure._fields_:
            member = f"{nested[field]}.{field}" if field in nested else field
            lines.append(
                f'_Static_assert(offsetof({name}, {member}) == {getattr(structure, field).offset}, "");'
            )
    dlpack = ["-include", Path(torch.__file__).parent / "include/ATen/dlpack.h"] * with_dlpack
    source = "\n".join(["#include <stddef.h>", '#include "fakelowp.h"', *lines])
    command = [
        "cc",
        "-fsyntax-only",
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-I{library.INCLUDE}",
        *dlpack,
        "-xc",
        "-",
    ]
    assert subprocess.run(command, input=source, text=True).returncode == 0
