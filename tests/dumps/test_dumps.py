import json
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import pytest

import fakelowp
from fakelowp.checking import examine, make_dump, replay
from fakelowp.checking.explanation import explain_dump
from fakelowp.checking.replaying import reproduced
from fakelowp.dumps import read_dump, write_dump, writing
from fakelowp.profiles import load_profile
from tests.checking.cases import FLUSHING, Device, cli, matmul, mismatch, subnormal_matmul

SAMPLE = Path(__file__).parents[1] / "samples" / "dump-v1"


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "a dump, déjà vu")


def edit(folder, change):
    manifest = json.loads((folder / "dump.json").read_text())
    change(manifest)
    (folder / "dump.json").write_text(json.dumps(manifest))


def test_the_sample_of_version_1_replays_and_is_explained(sample):
    dump = read_dump(sample)
    assert reproduced(replay(dump), dump)
    assert explain_dump(dump, 30).matches == ["subnormals=flush"]


def test_a_dump_holds_all_that_describes_the_failure():
    graph, feeds = subnormal_matmul()
    finding = examine(graph, feeds, FLUSHING, "reference:nnpi", "ulp:2")
    folder = write_dump(make_dump(finding, seed=7))
    dump = read_dump(folder)
    for stored, original in (
        (dump.feeds, feeds),
        (dump.actual, finding.actual),
        (dump.expected, finding.expected),
    ):
        assert fakelowp.compare(stored, original).ok
    assert (dump.seed, dump.backend.name, str(dump.criterion)) == (7, FLUSHING, "ulp:2")
    assert dump.backend.profile == load_profile("nnpi,subnormals=flush")
    assert {"fakelowp", "python", "numpy", "onnx", "llvmlite"} <= dump.versions.keys()
    assert set(finding.report().splitlines()) <= set(dump.summary.splitlines())
    assert f"fakelowp replay {folder}" in dump.summary


def test_replay_needs_neither_the_old_place_nor_the_profile_files(tmp_path, monkeypatch):
    chip, claim = tmp_path / "my chip.toml", tmp_path / "claim.toml"
    chip.write_text('base = "fp16"\nrounding = "up"\n')
    claim.write_text('base = "fp16-acc32"\n')
    case = matmul(k=100)
    folders = [
        mismatch(*case, f"emulator:{chip}", "reference:fp16").dump,
        mismatch(*case, f"emulator:{chip},isolate=true", "exact", f"bound:{claim}").dump,
    ]
    chip.unlink()
    claim.unlink()
    monkeypatch.chdir(tmp_path)
    for number, folder in enumerate(folders):
        folder.rename(tmp_path / f"moved {number}")
        result = cli("replay", f"moved {number}")
        assert result.exit_code == 1
        assert "Reproduced, bit for bit" in result.stdout


def test_narrow_dtypes_survive():
    error = mismatch(*matmul(dtype=ml_dtypes.bfloat16), "emulator:bf16,rounding=up", "reference:bf16")
    dump = read_dump(error.dump)
    assert dump.actual["y"].dtype == ml_dtypes.bfloat16
    assert reproduced(replay(dump), dump)


def test_a_fallback_is_replayed_too():
    device = Device("reference:nnpi,subnormals=flush")
    dump = read_dump(mismatch(*subnormal_matmul(), device, "reference:nnpi", "exact", fallback="exact").dump)
    assert replay(dump, device).backend.name == "device+exact"


def test_a_fallback_that_a_dump_may_not_load_is_named_again():
    spare = Device("reference:nnpi")
    error = mismatch(*subnormal_matmul(), FLUSHING, "reference:nnpi", "exact", fallback=spare)
    dump = read_dump(error.dump)
    assert "--fallback device" in str(error)
    with pytest.raises(fakelowp.Error, match="--fallback device"):
        replay(dump)
    assert reproduced(replay(dump, fallback=spare), dump)


def test_replay_on_a_mended_backend_passes(sample):
    result = cli("replay", sample, "--backend", "emulator:nnpi")
    assert result.exit_code == 0
    assert "No longer fails" in result.stdout


def test_parallel_writers_never_collide(sample, dump_dir):
    dump = read_dump(sample)
    with ThreadPoolExecutor(4) as pool:
        folders = list(pool.map(write_dump, [dump] * 12))
    assert sorted(folders) == sorted(dump_dir.iterdir())
    assert len(set(folders)) == 12


def test_a_dump_appears_whole_or_not_at_all(sample, dump_dir, monkeypatch):
    def full_disk(path, tensors):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writing, "write_tensors", full_disk)
    with pytest.raises(fakelowp.Error, match="No space left"):
        write_dump(read_dump(sample))
    assert not list(dump_dir.iterdir())


def test_a_hostile_graph_name_stays_inside_the_dump_folder(sample, dump_dir):
    dump = read_dump(sample)
    nodes = tuple(replace(dump.graph.nodes[0], op=f"../{op}", domain="x") for op in "ab")
    assert write_dump(replace(dump, graph=replace(dump.graph, nodes=nodes[:1]))).parent == dump_dir


@pytest.mark.parametrize(
    "name",
    [
        "onnxifi,library=libmine.so",
        "mxnet,LIBRARY=libmine.so",
        "onnxruntime,provider=../provider",
        "emulator:chip.toml",
        "chip.toml",
        "tvm:chip.toml",
        "mine",
    ],
)
def test_a_dump_never_picks_code_or_a_file(sample, name, tmp_path, monkeypatch):
    (tmp_path / "chip.toml").write_text('base = "nnpi"')
    (tmp_path / "my_plug_in.py").write_text("")
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info" / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info" / "entry_points.txt").write_text(
        "[fakelowp.backends]\nmine = my_plug_in:Mine\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    edit(sample, lambda manifest: manifest["backend"].update(name=name, profile=None))
    result = cli("replay", sample)
    assert result.exit_code == 2
    assert "name it again with --backend" in result.stderr
    assert "my_plug_in" not in sys.modules
    assert cli("replay", sample, "--backend", FLUSHING).exit_code == 1


@pytest.mark.parametrize("name", ["inputs.npz", "model.onnx", "dump.json", "summary.txt"])
def test_a_link_out_of_the_folder_is_refused(sample, name):
    (sample / name).unlink()
    (sample / name).symlink_to(SAMPLE / name)
    with pytest.raises(fakelowp.Error, match="is a link"):
        read_dump(sample)


def test_a_newer_dump_asks_for_an_upgrade(sample):
    edit(sample, lambda manifest: (manifest.clear(), manifest.update(version=2)))
    with pytest.raises(fakelowp.Error, match=r"version 2, from a newer fakelowp"):
        read_dump(sample)


@pytest.mark.parametrize("name", ["dump.json", "model.onnx", "inputs.npz", "actual.npz", "trial-outputs.npz"])
def test_a_truncated_or_missing_file_is_named(sample, name):
    data = (sample / name).read_bytes()
    (sample / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(fakelowp.Error, match=f"damaged.*{name}"):
        read_dump(sample)
    (sample / name).unlink()
    with pytest.raises(fakelowp.Error, match=name):
        read_dump(sample)


def test_the_folder_of_dumps_points_to_the_newest(sample):
    assert f"the newest dump inside it is {sample}" in cli("replay", sample.parent).stderr
    assert "there is no dump" in cli("replay", sample / "nothing").stderr
    assert read_dump(sample / "summary.txt").verdict == "wrong answer"


def test_a_manifest_saved_on_windows_reads_the_same(sample):
    text = (sample / "dump.json").read_text()
    (sample / "dump.json").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert read_dump(sample).backend == read_dump(SAMPLE).backend


def mutate_bytes(rng, folder):
    path = rng.choice(sorted(folder.iterdir()))
    data = bytearray(path.read_bytes())
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data))
        data[start : start + rng.choice((1, 1, 1, 8))] = rng.randbytes(rng.choice((0, 1, 1, 1)))
    path.write_bytes(data)


def mutate_manifest(rng, folder):
    def change(value):
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.8:
            change(value[key])
        else:
            value[key] = rng.choice(
                [None, True, -1, 2**70, 1.5, "", ",", "\ud800", "exact", [], [None], {}, {"a": []}]
            )

    edit(folder, change)


def swap_arrays(rng, folder):
    shutil.copyfile(*rng.sample(sorted(folder.glob("*.npz")), 2))


@pytest.mark.parametrize(
    ("mutate", "count"), [(mutate_bytes, 100), (mutate_manifest, 200), (swap_arrays, 15)]
)
def test_a_mutated_dump_works_or_gives_an_error(tmp_path, mutate, count):
    refused = 0
    for seed in range(count):
        folder = shutil.copytree(SAMPLE, tmp_path / str(seed))
        mutate(random.Random(seed), folder)
        try:
            dump = read_dump(folder)
            replay(dump).report()
            if mutate is swap_arrays or seed % 20 == 0:
                explain_dump(dump, 0.02)
        except fakelowp.Error:
            refused += 1
    assert 0 < refused < count
