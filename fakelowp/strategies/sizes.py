"""Which sizes to try, and how often: mostly tiny, then both sides of vector and block boundaries."""

from functools import lru_cache

LONGEST = 4100

_TINY = (1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9)
_VECTORS = (12, 15, 16, 17, 23, 24, 31, 32, 33, 47, 48, 49, 63, 64, 65)
_BLOCKS = (95, 96, 97, 98, 127, 128, 129, 130, 191, 255, 256, 257, 300)
_LONG = (511, 512, 513, 1023, 1025, 2049, 3000, 4097)


_TABLES = {
    "any": _TINY * 24 + _VECTORS * 2 + _BLOCKS[4:8],
    "main": _TINY * 18 + _VECTORS * 8 + _BLOCKS * 3 + _LONG,
    "long": _TINY * 2 + _VECTORS * 2 + _BLOCKS * 5 + _LONG * 3 + _LONG[-3:] * 6,
}


@lru_cache(maxsize=4096)
def likely_sizes(least: int, most: int, axis: str) -> tuple[int, ...]:
    """Sizes, simplest first, each as often as it should be drawn for this kind of axis."""
    allowed = sorted(size for size in _TABLES[axis] if least <= size <= most) or [max(least, 1)]
    empties = len(allowed) // (50 if axis == "any" else 18) + 1 if least == 0 else 0
    return (*allowed, *[0] * empties)


SIZE_CLASSES = {"empty": 0, "1-9": 9, "10-65": 65, "66-300": 300, "301-4100": LONGEST, "over 4100": 2**63}


def size_class(shapes: list[tuple[int, ...]]) -> str:
    """Where a case counts in a report of coverage: by its longest axis, unless a tensor is empty."""
    sizes = [size for shape in shapes for size in shape] or [1]
    longest = max(sizes) if min(sizes) else 0
    return next(name for name, most in SIZE_CLASSES.items() if longest <= most)
