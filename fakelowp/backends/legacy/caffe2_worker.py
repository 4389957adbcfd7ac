"""Runs a net on real Caffe2, in the second interpreter. An Int8 blob is (codes, scale, zero point)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from caffe2.python import core, workspace


def start() -> str:
    workspace.GlobalInit(["caffe2"])
    return str(torch.__version__)


def _feed(name: str, blob: Any) -> None:
    if isinstance(blob, np.ndarray):
        workspace.FeedBlob(name, blob)
        return
    codes, scale, zero_point = blob
    if codes.dtype == np.uint8:
        op, values = "Int8GivenTensorFill", codes.tobytes()
    else:
        op, values = "Int8GivenIntTensorFill", codes.ravel().tolist()
    arguments = {"shape": list(codes.shape), "values": values, "Y_scale": scale, "Y_zero_point": zero_point}
    workspace.RunOperatorOnce(core.CreateOperator(op, [], [name], **arguments))


def run(net: bytes, blobs: dict[str, Any], outputs: Sequence[str]) -> list[Any]:
    workspace.ResetWorkspace()
    for name, blob in blobs.items():
        _feed(name, blob)
    workspace.C.run_net_once(net)
    return [workspace.C.fetch_blob(name) for name in outputs]
