"""Compiles kernels, and keeps them in memory and on disk."""

import ctypes
import ctypes.util
import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from fakelowp.deadlines import outside_deadline
from fakelowp.errors import Error
from fakelowp.files import cache_folder, write_file
from fakelowp.kernels import recording
from fakelowp.kernels.emitter import Emitter
from fakelowp.kernels.target import Target, current_target
from fakelowp.kernels.threads import Work, in_parallel, worth_threads

MAX_FILES = 20_000  # of a few kB each; random graphs keep fusing new chains
MAX_LOADED = 1024

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_DIGEST_BYTES = 32
_llvm_lock = threading.RLock()

Generator = Callable[..., None]


def bind(generator: Generator, options: tuple[Any, ...], arguments: Sequence[Any]) -> Work:
    """The kernel that `generator(emitter, *options)` emits, on integers and on arrays, passed by address."""
    words = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
    packed: Any = (ctypes.c_int64 * len(words))(*words)
    packed.owners = arguments
    return partial(_kernel(generator, options), packed)


def launch(work: Work, count: int, cost: int) -> None:
    """Runs `count` independent items. `cost`, roughly one's operations, says if threads are worth waking."""
    if count:
        run = (
            partial(in_parallel, work, count, cost) if worth_threads(count, cost) else partial(work, 0, count)
        )
        recording.add(run)
        run()


def compile_object(generator: Generator, options: tuple[Any, ...], target: Target) -> bytes:
    emitter = Emitter(target)
    generator(emitter, *options)
    machine = target.machine()
    module = llvm.parse_assembly(emitter.finish())
    module.data_layout = str(machine.target_data)
    module.verify()
    # The code is vectorised already, so these few passes do as well as -O1, in half the time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)


@lru_cache(maxsize=MAX_LOADED)
@outside_deadline
def _kernel(generator: Generator, options: tuple[Any, ...]) -> Any:
    with _llvm_lock:
        target = current_target()
        name = hashlib.sha256(f"{generator.__module__}.{generator.__name__}{options!r}".encode()).hexdigest()
        path = _folder() / f"{name[:32]}.o"
        code = _read(path)
        if code is None:
            code = compile_object(generator, options, target)
            with suppress(Error):  # with nowhere to write, each process compiles for itself
                write_file(path, hashlib.sha256(code).digest() + code)
        _link_libm()
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        kernel: Any = _SIGNATURE(engine.get_function_address("kernel"))
        kernel.engine = engine  # owns the machine code
    return kernel


def _read(path: Path) -> bytes | None:
    """A cached object, unless it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == stored[:_DIGEST_BYTES] else None


@cache
def _folder() -> Path:
    """One folder for each version of the generators, of LLVM and of the CPU."""
    digest = hashlib.sha256(f"{llvmlite.__version__}{current_target()}{current_target().width}".encode())
    here = Path(__file__).parent
    for source in (*sorted(here.rglob("*.py")), here.parent / "profiles" / "formats.py"):
        digest.update(source.read_bytes())
    folder = cache_folder() / "kernels" / digest.hexdigest()[:16]
    with suppress(OSError):
        for name in os.listdir(folder)[MAX_FILES:]:
            (folder / name).unlink()
    return folder


@cache
def _link_libm() -> None:
    """Kernels call libm's float64 functions, which a statically linked Python does not export."""
    if not all(map(llvm.address_of_symbol, ("exp", "erf", "tanh"))):
        library = ctypes.util.find_library("m")
        if library:
            llvm.load_library_permanently(library)
