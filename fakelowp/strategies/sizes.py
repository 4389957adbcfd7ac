"""Which sizes to try, and how often: mostly tiny, then both sides of vector and block boundaries."""

from functools import lru_cache

LONGEST = 4100

_TINY = (1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9)
_VECTORS = (12, 15, 16, 17, 23, 24, 31, 32, 33, 47, 48, 49, 63, 64, 65)
_BLOCKS = (95, 96, 97, 98, 127, 128, 129, 130, 191, 255, 256, 257, 300)
_LONG = (511, 512, 513, 1023, 1025, 2049, 3000, 4097)


@lru_cache(maxsize=4096)
def likely_sizes(least: int, most: int, main: bool) -> tuple[int, ...]:
    """Sizes, simplest first, each as often as it should be drawn. A `main` axis is more often long."""
    if main:
        sizes = _TINY * 9 + _VECTORS * 4 + _BLOCKS * 2 + _LONG
    else:
        sizes = _TINY * 24 + _VECTORS * 2 + _BLOCKS[4:8]
    allowed = sorted(size for size in sizes if least <= size <= most) or [max(least, 1)]
    return (*allowed, *[0] * (len(allowed) // 60 + 1 if least == 0 else 0))


SIZE_CLASSES = {"empty": 0, "1-9": 9, "10-65": 65, "66-300": 300, "301-4100": LONGEST, "over 4100": 2**63}


def size_class(shapes: list[tuple[int, ...]]) -> str:
    """Where a case counts in a report of coverage: by its longest axis, unless a tensor is empty."""
    sizes = [size for shape in shapes for size in shape] or [1]
    longest = max(sizes) if min(sizes) else 0
    return next(name for name, most in SIZE_CLASSES.items() if longest <= most)
