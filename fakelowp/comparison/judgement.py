"""What `bound` or `noise` says of each element of one output."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Judgement:
    """Every array has the shape that the output should have."""

    lower: np.ndarray  # above `upper` where no finite value is legitimate
    upper: np.ndarray
    ok: np.ndarray  # the answer is one that the claim allows
    narrow: np.ndarray  # and any such finite answer would be right
    undecided: np.ndarray  # it is allowed, but not shown to be right
    far: np.ndarray  # it is undecided, and far from the exact value or not finite
    margins: tuple[float, float]  # the largest error that would pass: absolute, and relative
    excess: str = ""  # how the error exceeds the likely one, and where
    is_likely: bool = False  # whether the ends are those of the likely error, and not of the bound

    @property
    def meaningful(self) -> bool:
        """Whether `ok` everywhere amounts to a pass."""
        return not self.far.any()


def largest_margins(allowed: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    """The largest of the errors allowed, and of their ratios to the sizes that are not zero."""
    relative = allowed[sizes > 0] / sizes[sizes > 0]
    return float(allowed.max(initial=0)), float(relative.max(initial=0))
