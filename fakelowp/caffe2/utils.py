"""caffe2.python.utils."""

from typing import Any

import numpy as np

from fakelowp.frontends.caffe2.arguments import make_argument
from fakelowp.frontends.caffe2.schema import Argument


def MakeArgument(key: str, value: Any) -> Argument:
    return make_argument(key, value)


def NCHW2NHWC(tensor: np.ndarray) -> np.ndarray:
    return np.moveaxis(tensor, 1, -1)


def NHWC2NCHW(tensor: np.ndarray) -> np.ndarray:
    return np.moveaxis(tensor, -1, 1)
