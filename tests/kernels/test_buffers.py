import numpy as np
import pytest

import fakelowp


@pytest.mark.parametrize("count", [2**18, 2**23 + 1], ids=["large", "huge"])
def test_memory_is_used_again_only_after_its_last_view_dies(count):
    ones, twos = np.ones(count, np.float32), np.full(count, 2, np.float32)
    view = fakelowp.round(ones, "fp16")[1:]
    for _ in range(3):
        assert (fakelowp.round(twos, "fp16") == 2).all()
    assert (view == 1).all()
