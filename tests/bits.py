"""Bitwise comparison that owes nothing to fakelowp.compare."""

import numpy as np


def assert_same_bits(actual, expected, context=""):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), context
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    same = ((a == b) & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b))
    assert same.all(), f"{context}: {(~same).sum()} of {same.size} differ: {a[~same][:4]} for {b[~same][:4]}"
