"""The embedding kernel at its edges, against the reference."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

import fakelowp
from fakelowp.graph.model import single_node
from fakelowp.reference.embeddings import pack_rows
from tests.bits import assert_same_bits

LENGTHS = np.array([0, 1, 2, 63, 64, 65, 0, 129, 7], np.int32)  # on both sides of a run of rows


def sparse_numbers(rng, count, exponents):
    """Few bits are set, so sums often land on a tie, or just beside one."""
    mantissas = 1 + rng.choice([0, 1, 2, 3, 512, 513, 1022, 1023], count) / 1024
    return (rng.choice([-1, 1], count) * mantissas * 2.0 ** rng.integers(*exponents, count)).astype(
        np.float32
    )


def case(bits, columns, exponents, rows=50):
    rng = np.random.default_rng(columns)
    scale, bias = (sparse_numbers(rng, (rows, 1), exponents) for _ in range(2))
    with np.errstate(over="ignore"):
        table = pack_rows(rng.integers(0, 2**bits, (rows, columns), np.uint8), scale, bias, bits)
    indices = rng.integers(0, rows, LENGTHS.sum())
    indices[-1] = rows - 1
    weights = sparse_numbers(rng, len(indices), (-6, 3))
    return {"table": table, "indices": indices, "lengths": LENGTHS, "weights": weights}


def assert_engines_agree(feeds, bits, profile="nnpi"):
    graph = single_node("SparseLengthsReduce", feeds, bits=bits)
    actual, expected = (
        fakelowp.run(graph, feeds, f"{on}:{profile}")["y"] for on in ("emulator", "reference")
    )
    assert_same_bits(actual, expected)
    return actual


@pytest.mark.parametrize("exponents", [(-24, -12), (-20, 4), (-2, 2), (8, 16)], ids=str)
@pytest.mark.parametrize(("bits", "columns"), [(8, 1), (8, 64), (8, 130), (4, 36), (4, 98)])
def test_nnpi_rounds_ties_subnormals_and_huge_totals_as_the_reference_does(bits, columns, exponents):
    assert_engines_agree(case(bits, columns, exponents), bits)


@pytest.mark.parametrize("profile", ["fp16", "glow", "nnpi,rounding=up", "fp32,accumulator=fp64"])
def test_long_bags_under_other_arithmetic(profile):
    assert_engines_agree(case(8, 70, (-8, 0)), 8, profile)


def test_an_infinite_bias_passes_through():
    feeds = case(4, 8, (-2, 2))
    feeds["table"][feeds["indices"][0], -2:] = np.array([np.inf], np.float16).view(np.uint8)
    assert (abs(assert_engines_agree(feeds, 4)[1]) == 65504).all()


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
@pytest.mark.parametrize(("bits", "columns", "rows"), [(8, 1, 1), (8, 33, 50), (4, 2, 50)])
def test_nothing_past_the_table_is_read(bits, columns, rows):
    feeds, page = case(bits, columns, (-2, 2), rows), mmap.PAGESIZE
    space = np.frombuffer(mmap.mmap(-1, 2 * page), np.uint8)
    table = space[page - feeds["table"].size : page].reshape(feeds["table"].shape)
    table[...] = feeds["table"]
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(space.ctypes.data + page), page, 0) == 0
    assert_engines_agree({**feeds, "table": table}, bits)
