"""Results from a device that Python cannot call."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import fakelowp
from fakelowp.checking.saved import read_result
from fakelowp.graph import TensorType
from tests.checking.cases import FLUSHING, chain, cli, mismatch, saved
from tests.shared_material import ROOT


def everything(backend):
    graph, feeds = chain(np.float16)
    return graph, feeds, dict(fakelowp.run(replace(graph, outputs=tuple(graph.producers)), feeds, backend))


@pytest.mark.parametrize(
    ("kept", "words"), [("hrsgy", "Mul 'shrink' (node 3 of 5"), ("hgy", "3 nodes since the saved"), ("y", "")]
)
def test_saved_intermediates_name_the_first_wrong_node(kept, words):
    graph, feeds, right = everything("emulator:fp16-acc32")
    assert fakelowp.check(graph, feeds, actual={name: right[name] for name in kept}).ok
    wrong = everything(FLUSHING)[2]
    caught = mismatch(graph, feeds, actual={name: wrong[name] for name in kept})
    assert words in str(caught)
    assert "subnormals=flush" in cli("explain", caught.dump, "--seconds", 3).output


def test_the_command_takes_a_file_and_refuses_a_missing_output(tmp_path):
    graph, feeds, right = everything("emulator:fp16-acc32")
    case = "check", *saved(tmp_path, graph, feeds), "--actual", tmp_path / "got.npz"
    for tensors, status in (({"y": right["y"]}, 0), ({"y": -right["y"]}, 1), ({"h": right["h"]}, 2)):
        np.savez(tmp_path / "got.npz", **tensors)
        assert cli(*case).exit_code == status


@pytest.mark.parametrize(("format", "suffix"), [("onnx", "pb"), ("hex", "hex")])
def test_a_folder_is_judged_and_a_missing_result_is_no_pass(tmp_path, format, suffix):
    out = tmp_path / "cases"
    assert cli("vectors", "Add", "Gemm", "--examples", 3, "--format", format, "--out", out).exit_code == 0
    assert cli("check", out).exit_code == 2
    for expected in out.glob(f"*/test_data_set_0/output_0.{suffix}"):
        shutil.copy(expected, expected.with_stem("actual_0"))
    assert cli("check", out).exit_code == cli("check", out / "Add_000").exit_code == 0
    assert cli("vectors", "Add", "--out", out).exit_code == 2
    (out / f"Add_000/test_data_set_0/actual_0.{suffix}").write_text("zz")
    shutil.rmtree(out / "Gemm_002")
    result = cli("check", out, "--json")
    assert (result.exit_code, len(json.loads(result.stdout)["missing"])) == (2, 2)


def test_a_hex_result_may_have_a_length_that_the_model_leaves_open(tmp_path):
    (path := tmp_path / "actual_0.hex").write_text("1 2 3\n4 5 6\n")
    assert read_result(path, TensorType(np.dtype(np.int64), (None, 3))).tolist() == [[1, 2, 3], [4, 5, 6]]


def test_a_folder_from_version_1_is_judged():
    assert cli("check", ROOT / "tests/samples/vectors-v1").exit_code == 0


BENCH = """
#include <stdlib.h>
#include <string.h>
#include "vectors.h"

int main(int count, char **arguments) {
    for (int at = 0; at < fakelowp_vector_count; at++) {
        const fakelowp_vector *vector = &fakelowp_vectors[at];
        const uint16_t *x = vector->inputs[0].data;
        uint16_t *y = malloc(2 * vector->inputs[0].count + 1);
        for (size_t i = 0; i < vector->inputs[0].count; i++) {
            uint16_t value = count > 2 && !(x[i] & 0x7c00) ? x[i] & 0x8000 : x[i]; /* the fault: it flushes */
            y[i] = strcmp(vector->op, "Abs") ? value ^ 0x8000 : value & 0x7fff;
        }
        if (fakelowp_save(arguments[1], vector, 0, y)) return 1;
        free(y);
    }
    return 0;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_c_bench_and_its_planted_fault(tmp_path):
    out, bench = tmp_path / "cases", tmp_path / "bench"
    assert cli("vectors", "Abs", "Neg", "--profile", "fp16", "--format", "c", "--out", out).exit_code == 0
    flags = "-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-I", out
    subprocess.run(["cc", *flags, "-o", bench, "-x", "c", "-"], input=BENCH, text=True, check=True)
    subprocess.run([bench, out], check=True)
    assert cli("check", out).exit_code == 0
    subprocess.run([bench, out, "faulty"], check=True)
    result = cli("check", out, "--json")
    (failure,) = json.loads(result.stdout)["failures"]
    assert (result.exit_code, sorted(failure["culprits"])) == (1, ["Abs", "Neg"])
    assert "subnormals are flushed" in failure["explanation"]
    assert (
        "subnormals=flush"
        in cli("explain", out / f"{failure['op']}_{failure['index']:03}", "--seconds", 2).output
    )
