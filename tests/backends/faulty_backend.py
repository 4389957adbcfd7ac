"""A plug-in whose Relu is right, and whose other operators each fail in a way of their own."""

import ctypes
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np

import fakelowp


def _hang():
    """Starts a helper, as a compiler would, and then blocks in C without releasing the GIL."""
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    print("pids", os.getpid(), helper.pid, file=sys.stderr)
    if path := os.environ.get("FAULTY_PIDS"):
        Path(path).write_text(f"{os.getpid()} {helper.pid}\n")
    ctypes.PyDLL(None).sleep(120)


FAULTS = {
    "Neg": lambda: ctypes.string_at(0),
    "Abs": os.abort,
    "Floor": lambda: os._exit(3),
    "Exp": _hang,
    "Log": lambda: 1 / 0,
}


class Faulty:
    name = "faulty"

    def __init__(self):
        self.versions = {"pid": str(os.getpid())}

    def supports(self, node, graph):
        return node.op != "Sin"

    def compile(self, graph):
        (node,) = graph.nodes
        if node.op == "Sin":
            raise fakelowp.Unsupported("no sines")
        if node.op == "Cos":
            raise RuntimeError("out of registers")

        def run(feeds):
            print(f"running {node.op}")
            if node.op in FAULTS:
                FAULTS[node.op]()
            x = feeds[node.inputs[0]]
            return {node.outputs[0]: np.maximum(x, x.dtype.type(0))}

        return run


class Absent:
    def __init__(self):
        raise RuntimeError("no device found")


class Positional(Faulty):
    def compile(self, graph):
        return lambda feeds: list(feeds.values())


class Tidy(Faulty):
    """Leaves a file while a program of its own is alive."""

    def compile(self, graph):
        program, path = super().compile(graph), Path(os.environ["FAULTY_PROGRAM"])
        path.touch()
        weakref.finalize(program, path.unlink)
        return program
