import numpy as np
import pytest

from fakelowp.emulator.tensors import Tensor, apply
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import FP32


def some_view(rng, shape):
    """Any order in memory, with gaps, reversed axes, repeated values and missing leading axes."""
    shape = [
        size if rng.random() < 0.8 else 1 for size in shape[rng.integers(len(shape) + 1) * rng.integers(2) :]
    ]
    steps, order = rng.choice([1, 1, 1, 2, -1, 0], len(shape)), rng.permutation(len(shape))
    stored = [size * abs(step) if step else 1 for size, step in zip(shape, steps, strict=True)]
    array = np.asarray(
        rng.integers(0, 200, np.array(stored, int)[order]), rng.choice(["f2", "f4", "f8", "u1"])
    )
    view = array.transpose(np.argsort(order))[(*(slice(None, None, step or 1) for step in steps), ...)]
    return np.broadcast_to(view, shape)


@pytest.mark.parametrize("seed", range(4))
def test_a_pass_reads_any_view(seed):
    rng = np.random.default_rng(seed)
    for _ in range(250):
        shape = rng.choice([0, 1, 1, 2, 3, 7, 8, 33, 41], rng.integers(4)).tolist()
        a, b = some_view(rng, shape), some_view(rng, shape)
        total = apply("add", Tensor.of(a), Tensor.of(b), setting=Rounding(FP32)).array()
        np.testing.assert_array_equal(total, a.astype(np.float32) + b.astype(np.float32), strict=True)
