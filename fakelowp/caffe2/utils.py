"""caffe2.python.utils."""

from typing import Any

from fakelowp.frontends.caffe2.arguments import make_argument
from fakelowp.frontends.caffe2.schema import Argument


def MakeArgument(key: str, value: Any) -> Argument:
    return make_argument(key, value)
