"""Cases of Resize."""

import numpy as np

from fakelowp.strategies.sketch import NEVER, Drawn, Layer, Sketch, cases

_COORDINATES = (None, "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric")


def _resize(s: Sketch, x: Drawn) -> Drawn:
    attributes = s.attributes(
        mode=(None, "linear", "linear", "cubic"), coordinate_transformation_mode=_COORDINATES
    )
    if attributes["mode"] is None:
        attributes |= s.attributes(nearest_mode=(None, "floor", "ceil", "round_prefer_ceil"))
    if attributes["mode"] == "cubic":
        attributes |= s.attributes(cubic_coeff_a=(None, -0.5), exclude_outside=(None, 1))
    axes = range(2 - x.rank, 0)
    if s.rarely("by sizes"):
        shape = (
            *x.shape[:2],
            *(
                s.size(
                    f"new size {axis}", most=130 if s.room else 17, beside=x.shape[1] * 64 if s.room else 1
                )
                for axis in axes
            ),
        )
        return s.add("Resize", [x, None, None, s.constant("sizes", shape, np.int64)], shape, **attributes)
    factors = [
        s.pick(
            f"scale {axis}",
            (2.0, 1.0, 1.5, 3.0, 4.0, *(each for each in (0.5, 0.75, 0.25) if each * x.shape[axis] >= 1)),
        )
        for axis in axes
    ]
    shape = (*x.shape[:2], *(int(x.shape[axis] * factors[axis]) for axis in axes))
    return s.add("Resize", [x, None, s.constant("scales", [1, 1, *factors], np.float32)], shape, **attributes)


cases.update({"Resize": Layer(_resize, (3, 4, 4, 4), -1, NEVER, 33)})
