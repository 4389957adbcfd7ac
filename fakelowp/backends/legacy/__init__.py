"""Real Caffe2 and MXNet, which need Python 3.9 and so run in a second interpreter.

Graphs are translated here. The `*_worker.py` files run over there, and import nothing of ours.
"""

from pathlib import Path

from fakelowp.backends.registry import legacy_python
from fakelowp.backends.workers.process import Worker


def legacy_worker(name: str, timeout: str) -> Worker:
    script = Path(__file__).with_name(f"{name}_worker.py")
    # -E: this interpreter's PYTHONPATH would give the other one packages that it cannot load.
    return Worker(name, [str(legacy_python()), "-E"], script, float(timeout), {})
