import io
import pickle
import re
import zipfile

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper
from safetensors.numpy import save_file

import fakelowp
from fakelowp.frontends import load_model
from fakelowp.frontends.tensor_files import SUFFIXES, read_tensors, write_tensors
from tests.frontends.onnx_builders import parse

X = np.random.default_rng(0).standard_normal((2, 3), np.float32)
ONE_INPUT = parse("(float[N,3] x) => (y) { y = Neg(x) }")
TWO_INPUTS = parse("(float[N,3] x, int64[1] axes) => (y) { y = ReduceSum(x, axes) }")

SAVERS = {
    "plain.npz": lambda path: np.savez(path, x=X),
    "compressed.npz": lambda path: np.savez_compressed(path, x=X),
    "unnamed.npz": lambda path: np.savez(path, X),
    "float64.npz": lambda path: np.savez(path, x=X.astype(np.float64)),
    "big-endian.npy": lambda path: np.save(path, X.astype(">f8")),
    "entrée fortran.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "named.pb": lambda path: path.write_bytes(numpy_helper.from_array(X, "x").SerializeToString()),
    "UNNAMED.PB": lambda path: path.write_bytes(numpy_helper.from_array(X).SerializeToString()),
    "x.safetensors": lambda path: save_file({"x": X}, path),
    "misnamed.npy": lambda path: save_file({"x": X}, path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_however_it_was_saved_the_feed_is_the_same(tmp_path, name):
    SAVERS[name](tmp_path / name)
    feed = load_model(ONE_INPUT, tmp_path / name)[1]["x"]
    np.testing.assert_array_equal(feed, X, strict=True)
    assert feed.flags.c_contiguous


@pytest.mark.parametrize("names", [("x.npy", "axes.npy"), ("input_0.pb", "input_1.npy")])
def test_a_folder_holds_one_file_for_each_input(tmp_path, names):
    write_tensors(tmp_path / names[0], {"": X})
    np.save(tmp_path / names[1], np.int32([1]))
    np.save(tmp_path / "output_0.npy", X)
    feeds = load_model(TWO_INPUTS, tmp_path)[1]
    assert [(name, array.dtype) for name, array in feeds.items()] == [("x", np.float32), ("axes", np.int64)]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.uint8, bool])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_round_trip(tmp_path, suffix, dtype, shape):
    array = np.abs(np.resize(X, shape)).astype(dtype)
    write_tensors(tmp_path / f"t{suffix}", {"../a/b": array})
    ((name, back),) = read_tensors(tmp_path / f"t{suffix}").items()
    assert name == ("arr_0" if suffix == ".npy" else "../a/b")
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


def npy_header(shape):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def save_bomb(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy_header((2**29,)))
        archive.filelist[0].file_size = 2**31  # what the directory declares is all that is looked at


def save_like_torch(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(1))


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("a.npy", lambda path: np.save(path, np.array([{}])), "pickled"),
        ("a.npz", lambda path: np.savez(path, x=np.array([{}])), "pickled"),
        ("a.npy", lambda path: path.write_bytes(pickle.dumps(X)), "pickled"),
        ("a.pt", save_like_torch, "pickled"),
        ("a.npz", save_bomb, "unpacks to"),
        ("a.npy", lambda path: path.write_bytes(npy_header((10**6, 10**6))), "limit"),
        ("a.npy", lambda path: path.write_bytes(npy_header((10**9,))), "truncated"),
        ("a.npy", lambda path: np.save(path, ["text"]), "not real numbers"),
        ("a.csv", lambda path: path.write_text("1,2,3"), "none of .npz"),
        ("a.npz", lambda path: path.touch(), "empty"),
        ("a.npz", lambda path: None, "No such file"),
        ("folder", lambda path: path.mkdir(), "holds no"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, name, save, message):
    save(tmp_path / name)
    with pytest.raises(fakelowp.Error, match=message):
        read_tensors(tmp_path / name)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, r"missing inputs 'x' \(float32 of shape \[N, 3\]\), 'axes'"),
        ({"x": X, "axis": [1]}, "did you mean 'axes'"),
        ({"x": X.T, "axes": [1]}, r"has the shape \[3, 2\]"),
        ({"x": X, "axes": [0.5]}, "not int64"),
        ({"x": [[1], [2, 3]], "axes": [1]}, "not an array"),
        ((X, [1], X), "takes 2 inputs, not 3"),
    ],
)
def test_bad_feeds_are_refused_with_the_cause(feeds, message):
    with pytest.raises(fakelowp.Error, match=message):
        load_model(TWO_INPUTS, feeds)


def test_a_float64_feed_is_rounded_once():
    x = np.full((1, 3), 1 + 2**-11 + 2**-30)
    assert fakelowp.run(ONE_INPUT, x, "reference:fp16")["y"][0, 0] == -1.0009765625


def test_a_type_that_safetensors_lacks_is_refused(tmp_path):
    with pytest.raises(fakelowp.Error, match=r"use \.npz"):
        write_tensors(tmp_path / "t.safetensors", {"y": np.zeros(2, ml_dtypes.float6_e3m2fn)})


NARROW = [getattr(ml_dtypes, name) for name in dir(ml_dtypes) if re.match(r"(b?float|u?int)\d", name)]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("dtype", [*"?bhiqBHIQefdg", *NARROW])
def test_what_we_write_we_read(tmp_path, suffix, dtype):
    path, dtype = tmp_path / f"x{suffix}", np.dtype(dtype)
    for values in (1, [], [[1, 0, 1], [0.5, -1, 2]], [2, 1, 1]):
        array = np.float32(values).astype("i1" if dtype.kind == "u" else "f").astype(dtype)
        try:
            write_tensors(path, {"x": array})
        except fakelowp.Error as error:
            assert suffix in (".pb", ".safetensors")
            assert ("use .npz" in str(error), path.exists()) == (True, False)
            assert not re.fullmatch(
                r"b?float(16|32|64|8_e4m3fn|8_e5m2|8_e.m.fnuz)|u?int(8|16|32|64)|bool", dtype.name
            )
            continue
        (read,) = read_tensors(path).values()
        assert (read.dtype, read.shape, read.tobytes()) == (array.dtype, array.shape, array.tobytes())
