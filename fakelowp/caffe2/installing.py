"""Makes `import caffe2...` find our modules."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

import numpy as np

from fakelowp.errors import Error

# Ours, by Caffe2's name. None is a package, or a module that only loaded libraries.
_MODULES = {
    "caffe2": None,
    "caffe2.proto": None,
    "caffe2.proto.caffe2_pb2": "caffe2_pb2",
    "caffe2.python": None,
    "caffe2.python.core": "core",
    "caffe2.python.workspace": "workspace",
    "caffe2.python.utils": "utils",
    "caffe2.python.fakefp16_transform_lib": "transform",
    "caffe2.python.hypothesis_test_util": "test_cases",
    "caffe2.python.hip_test_util": "test_cases",
    "caffe2.python.mkl_test_util": "test_cases",
    "caffe2.python.test_util": "test_cases",
    "caffe2.python._import_c_extension": None,
    "caffe2.python.brew": "brew",
    "caffe2.python.model_helper": "model_helper",
    "caffe2.python.modeling": None,
    "caffe2.python.modeling.initializers": "model_helper",
    "caffe2.python.fakelowp": None,
    "caffe2.python.fakelowp.init_shared_libs": None,
    "caffe2.python.fakelowp.test_utils": "test_utils",
    "caffe2.python.onnx": None,
    "caffe2.python.onnx.onnxifi": "onnxifi",
    "caffe2.python.serialized_test": None,
    "caffe2.python.serialized_test.serialized_test_util": "test_cases",
}

# What NumPy has removed since Caffe2's tests were written.
_OLD_NUMPY_NAMES = {
    **dict.fromkeys(("Inf", "Infinity", "PINF", "infty"), np.inf),
    **dict.fromkeys(("NaN", "NAN"), np.nan),
    "NINF": -np.inf,
    "PZERO": 0.0,
    "NZERO": -0.0,
    "float": float,
    "float_": np.float64,
    "int": int,
    "object": object,
    "product": np.prod,
}


class _Importer(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name in _MODULES:
            return ModuleSpec(name, self, is_package=not _MODULES[name])
        # In a checkout of Caffe2, the tests are themselves modules of the package that we replace.
        parents = name.split(".")[:-1]
        is_inside = ".".join(parents) in _MODULES
        return (
            PathFinder.find_spec(name, [os.path.join(root, *parents) for root in sys.path])
            if is_inside
            else None
        )

    def exec_module(self, module: ModuleType) -> None:
        if ours := _MODULES[module.__name__]:
            sys.modules[module.__name__] = import_module(f"fakelowp.caffe2.{ours}")


_IMPORTER = _Importer()


def install() -> None:
    """From now on `import caffe2...` gives fakelowp's Caffe2 API, and NumPy has its old names back."""
    if _IMPORTER in sys.meta_path:
        return
    if "caffe2" in sys.modules:
        raise Error("another caffe2 has already been imported; call fakelowp.caffe2.install() before that")
    sys.meta_path.insert(0, _IMPORTER)
    for name, value in _OLD_NUMPY_NAMES.items():
        vars(np).setdefault(name, value)
