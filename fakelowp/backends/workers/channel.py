"""The messages between fakelowp and a worker, and, run as a script, the worker's main loop.

The second interpreter runs this file too, so it keeps to Python 3.9 and imports nothing of ours.
A message is JSON followed by the bytes of its arrays. Nothing is pickled.
"""

from __future__ import annotations

import faulthandler
import json
import os
import runpy
import signal
import socket
import struct
import sys
import traceback
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

_LENGTH = struct.Struct("<Q")


def send(channel: socket.socket, message: Any) -> None:
    arrays: list[np.ndarray] = []

    def encode(value: Any) -> Any:
        if isinstance(value, np.generic):
            return {"scalar": encode(np.asarray(value))}
        if isinstance(value, np.ndarray):
            if value.dtype.kind in "OSU":
                raise TypeError(f"an array must hold numbers, not {value.dtype}")
            arrays.append(np.ascontiguousarray(value, value.dtype.newbyteorder("=")))
            return {"array": [value.dtype.name, value.shape]}
        if isinstance(value, bytes):
            return {"bytes": encode(np.frombuffer(value, np.uint8))}
        if isinstance(value, Mapping):
            return {"map": [[key, encode(each)] for key, each in value.items()]}
        if isinstance(value, (list, tuple)):
            return [encode(each) for each in value]
        return value

    header = json.dumps(encode(message)).encode()
    channel.sendall(_LENGTH.pack(len(header)) + header)
    for array in arrays:
        if array.size:
            channel.sendall(array.reshape(-1).view(np.uint8).data)


def receive(channel: socket.socket) -> Any:
    """Lists come back as tuples. Raises EOFError if the other side has gone."""

    def read(count: int) -> np.ndarray:
        buffer = np.empty(count, np.uint8)
        rest = buffer.data
        while len(rest):
            received = channel.recv_into(rest)
            if not received:
                raise EOFError
            rest = rest[received:]
        return buffer

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(decode(each) for each in value)
        if not isinstance(value, dict):
            return value
        if "scalar" in value:
            return decode(value["scalar"])[()]
        if "bytes" in value:
            return decode(value["bytes"]).tobytes()
        if "map" in value:
            return {key: decode(each) for key, each in value["map"]}
        dtype, shape = np.dtype(value["array"][0]), value["array"][1]
        return read(int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)

    (length,) = _LENGTH.unpack(read(_LENGTH.size).data)
    return decode(json.loads(read(length).tobytes()))


def _die_with_parent(lifeline: int) -> None:
    """Has the kernel kill this process group when the pipe closes, even in a hung native call."""
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _serve(channel: socket.socket, script: str) -> None:
    """Answers each request by calling the function of that name in `script`."""
    functions = runpy.run_path(script)
    caveats: list[str] = []
    show = warnings.showwarning

    def keep_or_show(message: Any, category: Any, *where: Any) -> None:
        if category.__name__ == "Caveat":
            caveats.append(str(message))
        else:
            show(message, category, *where)

    warnings.showwarning = keep_or_show  # type: ignore[assignment]
    while True:
        try:
            name, arguments = receive(channel)
        except EOFError:
            return
        try:
            send(channel, {"result": functions[name](*arguments), "caveats": caveats})
            caveats.clear()
        except Exception as error:
            traceback.print_exc()
            kinds = [kind.__name__ for kind in type(error).__mro__]
            send(channel, {"kinds": kinds, "message": str(error), "stderr": getattr(error, "stderr", "")})


if __name__ == "__main__":
    _channel, _lifeline = map(int, sys.argv[1:3])
    os.set_inheritable(_channel, False)
    _die_with_parent(_lifeline)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)  # shows where a hung worker is, and ends it
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(os.path.realpath(__file__))]
    _serve(socket.socket(fileno=_channel), sys.argv[3])
