"""Which sizes to try, and how often: mostly tiny, then both sides of vector and block boundaries."""

from functools import lru_cache
from math import prod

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


# Activations of vision, language and speech models, by rank.
_REAL_SHAPES: tuple[tuple[int, ...], ...] = (
    *((4096,), (11008,), (50257,), (2**17 + 1,), (10**6,)),
    *((1, 4096), (16, 1024), (33, 512), (64, 256), (128, 128), (256, 64), (77, 768), (197, 768), (128, 1024)),
    *((8, 4096), (32, 4096), (8, 11008), (2, 32000), (1, 128256)),
    *((512, 512), (2048, 64), (4097, 48), (1024, 1024)),
    *((1, 128, 256), (2, 197, 384), (1, 128, 768), (12, 64, 64), (12, 128, 64), (96, 49, 32), (1, 80, 3000)),
    *((1, 1, 4096), (1, 16, 8192), (1, 512, 256), (4, 256, 1024)),
    *((1, 3, 96, 96), (1, 3, 224, 224), (1, 32, 112, 112), (1, 16, 56, 56), (1, 64, 56, 56), (1, 64, 28, 28)),
    *((2, 128, 28, 28), (1, 256, 14, 14), (1, 512, 7, 7), (8, 512, 7, 7), (1, 960, 7, 7), (1, 2048, 7, 7)),
    *((32, 16, 14, 14), (1, 320, 32, 32), (1, 12, 128, 128), (2, 8, 77, 64), (1, 4, 270, 480)),
    *((1, 16, 4, 28, 28), (2, 3, 8, 56, 56), (1, 64, 8, 14, 14)),
)


@lru_cache(maxsize=256)
def real_shapes(rank: int, room: int, longest: int) -> list[tuple[int, ...]]:
    """Those that fit, from the smallest. Where none does, some that are cut down."""
    shapes = sorted((shape for shape in _REAL_SHAPES if len(shape) == rank), key=lambda shape: prod(shape))
    fitting = [shape for shape in shapes if prod(shape) <= room and max(shape) <= longest]
    if room >= 2**20:  # cases with this much room are few, so they use it
        fitting = fitting[-4:]
    side = min(longest, int(room ** (1 / rank)))
    return fitting or [tuple(min(size, side) for size in shape) for shape in shapes] or [(2,) * rank]


SIZE_CLASSES = {"empty": 0, "1-9": 9, "10-65": 65, "66-300": 300, "301-4100": LONGEST, "over 4100": 2**63}


def size_class(shapes: list[tuple[int, ...]]) -> str:
    """Where a case counts in a report of coverage: by its longest axis, unless a tensor is empty."""
    sizes = [size for shape in shapes for size in shape] or [1]
    longest = max(sizes) if min(sizes) else 0
    return next(name for name, most in SIZE_CLASSES.items() if longest <= most)
