"""The strategies of hypothesis_test_util."""

from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

__all__ = ["arrays", "dims", "elements_of_type", "floats", "tensor", "tensor1d", "tensors", "tensors1d"]
__all__ += ["lengths", "lengths_tensor", "sparse_lengths_tensor"]
__all__ += ["segment_ids", "segmented_tensor", "sparse_segmented_tensor"]


def floats(
    min_value: float | None = None, max_value: float | None = None, width: int = 32, **options: Any
) -> Any:
    """The limits are rounded to the width, as Hypothesis demands."""
    low, high = (
        None if each is None else float(np.array(each, f"float{width}")) for each in (min_value, max_value)
    )
    return st.floats(low, high, width=width, **options)  # type: ignore[arg-type]


def dims(min_value: int = 1, max_value: int = 5) -> Any:
    return st.integers(min_value, max_value)


def elements_of_type(dtype: Any = np.float32, filter_: Any = None) -> Any:
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        elements = floats(-1, 1, 8 * dtype.itemsize)
    else:
        elements = st.booleans() if dtype.kind == "b" else st.integers(0, np.iinfo(dtype).max)
    return elements.filter(filter_) if filter_ else elements


def arrays(dims: Any, dtype: Any = np.float32, elements: Any = None, unique: bool = False) -> Any:
    shape = dims if isinstance(dims, int | st.SearchStrategy) else tuple(map(int, dims))
    return hnp.arrays(
        dtype, shape, elements=elements_of_type(dtype) if elements is None else elements, unique=unique
    )


def _shapes(min_dim: int, max_dim: int, **sizes: int) -> Any:
    return st.lists(dims(**sizes), min_size=min_dim, max_size=max_dim).map(tuple)


def tensor(
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: Any = np.float32,
    elements: Any = None,
    unique: bool = False,
    **sizes: int,
) -> Any:
    return arrays(_shapes(min_dim, max_dim, **sizes), dtype, elements, unique)


def tensors(
    n: int, min_dim: int = 1, max_dim: int = 4, dtype: Any = np.float32, elements: Any = None, **sizes: int
) -> Any:
    """Lists of `n` tensors of one shape."""
    shapes = _shapes(min_dim, max_dim, **sizes)
    return shapes.flatmap(lambda shape: st.lists(arrays(shape, dtype, elements), min_size=n, max_size=n))


def tensor1d(min_len: int = 1, max_len: int = 64, dtype: Any = np.float32, elements: Any = None) -> Any:
    return tensor(1, 1, dtype, elements, min_value=min_len, max_value=max_len)


def tensors1d(
    n: int, min_len: int = 1, max_len: int = 64, dtype: Any = np.float32, elements: Any = None
) -> Any:
    return tensors(n, 1, 1, dtype, elements, min_value=min_len, max_value=max_len)


def segment_ids(size: int, is_sorted: bool) -> Any:
    """Sorted ids start at 0 and leave none out."""
    if is_sorted:
        return arrays([size], np.int32, st.integers(0, 1)).map(
            lambda steps: np.cumsum(steps, dtype=np.int32) - steps[:1]
        )
    return arrays([size], np.int32, st.integers(0, 2 * size))


def lengths(size: int, min_segments: int | None = None, max_segments: int | None = None, **_: Any) -> Any:
    """Lengths that add up to `size`."""
    least, most = max(min_segments or 0, 1), size if max_segments is None else max_segments
    if not most:
        return st.just(np.zeros(0, np.int32))
    cuts = st.lists(st.integers(0, size), min_size=least - 1, max_size=max(most, least) - 1)
    return cuts.map(lambda each: np.diff([0, *sorted(each), size]).astype(np.int32))


@st.composite
def _segmented(
    draw: Any,
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: Any = np.float32,
    is_sorted: bool = True,
    elements: Any = None,
    segment_generator: Any = segment_ids,
    allow_empty: bool = False,
    itype: Any = None,
    **sizes: int,
) -> tuple[np.ndarray, ...]:
    """Data and its segments. With `itype`: data, indices into it, and their segments."""
    shape, is_empty = draw(_shapes(min_dim, max_dim, **sizes)), allow_empty and draw(st.booleans())
    if itype is None:
        data = draw(arrays((0, *shape) if is_empty else shape, dtype, elements))
        return data, draw(segment_generator(len(data), is_sorted=is_sorted))
    indices = draw(arrays([0 if is_empty else draw(dims(1, shape[0]))], itype, dims(0, shape[0] - 1)))
    return (
        draw(arrays(shape, dtype, elements)),
        indices,
        draw(segment_generator(len(indices), is_sorted=is_sorted)),
    )


def lengths_tensor(min_segments: int | None = None, max_segments: int | None = None, **options: Any) -> Any:
    cut = partial(lengths, min_segments=min_segments, max_segments=max_segments)
    return _segmented(segment_generator=cut, **options)


segmented_tensor = _segmented
sparse_segmented_tensor = partial(_segmented, itype=np.int64)
sparse_lengths_tensor = partial(sparse_segmented_tensor, segment_generator=lengths)
