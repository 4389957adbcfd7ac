"""merge_fp32_inputs_into_fp16: the batched float inputs travel to the device as one half tensor."""

from collections.abc import Collection, Mapping
from itertools import count

import numpy as np

from fakelowp.caffe2.offloading.hints import expected_type
from fakelowp.frontends.caffe2.arguments import make_operator
from fakelowp.frontends.caffe2.blobs import Blob
from fakelowp.frontends.caffe2.operators import input_roles
from fakelowp.frontends.caffe2.steps import NetStep, free_inputs
from fakelowp.graph import TensorType
from fakelowp.graph.inference import static_shape

_WIDE, _NARROW = "default_fp32_input_concated", "default_fp16_input_concated"


def merge_float_inputs(
    steps: list[NetStep],
    present: Mapping[str, Blob],
    hints: Mapping[str, TensorType],
    weights: Collection[str],
    batch: int,
) -> tuple[list[NetStep], set[int]]:
    """The new steps, and the positions of those that must stay native."""
    roles, widths = input_roles(steps), {}
    for name in free_inputs(steps):
        blob = present.get(name)
        hint = TensorType.of(blob) if isinstance(blob, np.ndarray) else hints.get(name)
        type = expected_type(roles.get(name, ""), hint, None)
        shape = static_shape(type) or ()
        if name not in weights and type.dtype == np.float32 and len(shape) == 2 and shape[0] == batch:
            widths[name] = shape[1]
    if not widths:
        return steps, set()
    positions = count(len(steps))

    def step(op_type: str, inputs: list[str], outputs: list[str], **arguments: object) -> NetStep:
        return NetStep(
            make_operator(op_type, inputs, outputs, **arguments), next(positions), (*inputs,), (*outputs,)
        )

    native = [
        step("Concat", [*widths], [_WIDE, f"{_WIDE}_split_info"], axis=1),
        step("FloatToHalf", [_WIDE], [_NARROW]),
    ]
    halves, floats = ({name: f"{name}_split_{kind}" for name in widths} for kind in ("fp16", "fp32"))
    widen = [step("HalfToFloat", [halves[name]], [floats[name]]) for name in widths]
    split = step("Split", [_NARROW], [*halves.values()], axis=1, split=widths.values())
    readers = [each.with_names(floats) for each in steps]
    return [*native, split, *widen, *readers], {each.position for each in native}
