"""Compiles the C that the tests load, and leaves the registries as they were found."""

import shutil
import subprocess
from contextlib import contextmanager

from fakelowp import library
from fakelowp.graph.custom import CUSTOM_OPERATORS, LIBRARY_PATHS
from fakelowp.library.loading import LOADED
from fakelowp.library.registration import unregister
from tests.shared_material import ROOT, require

EXAMPLES = ROOT / "examples"


def build(source, built, *flags):
    require(shutil.which("cc"), "needs a C compiler")
    options = ["-shared", "-fPIC", "-Wall", "-Werror", f"-I{library.INCLUDE}", *flags]
    subprocess.run(["cc", *options, source, "-o", built, "-lm"], check=True)
    return built


def build_text(text, built, *flags):
    source = built.with_suffix(".c")
    source.write_text(f'#include "fakelowp.h"\n{text}')
    return build(source, built, *flags)


@contextmanager
def forgetting_libraries():
    names, paths = set(CUSTOM_OPERATORS), list(LIBRARY_PATHS)
    try:
        yield
    finally:
        for name in CUSTOM_OPERATORS.keys() - names:
            unregister(name)
        for path in set(LIBRARY_PATHS) - set(paths):
            del LOADED[path]
        LIBRARY_PATHS[:] = paths
