"""The CPU that kernels are compiled for."""

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from fakelowp.errors import Error, unknown

# What FAKELOWP_CPU may name: the x86-64 levels, each with the features that kernels look for.
_LEVELS = {
    "x86-64": (),
    "x86-64-v2": ("sse4.2",),
    "x86-64-v3": ("sse4.2", "avx2", "f16c", "fma"),
    "x86-64-v4": ("sse4.2", "avx2", "f16c", "fma", "avx512f"),
}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: tuple[str, ...]

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def width(self) -> int:
        """float32 values in a vector."""
        return 16 if "+avx512f" in self.features else 8 if "+avx2" in self.features else 4

    @property
    def converts_half(self) -> bool:
        return self.is_arm or "+f16c" in self.features

    @property
    def has_fma(self) -> bool:
        return self.is_arm or "+fma" in self.features

    def machine(self) -> llvm.TargetMachine:
        features = ",".join(self.features)
        return llvm.Target.from_triple(self.triple).create_target_machine(self.cpu, features, opt=2, jit=True)


@cache
def current_target() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, host = llvm.get_process_triple(), llvm.get_host_cpu_features()
    level = os.environ.get("FAKELOWP_CPU", "").strip().lower()
    if not level:
        return Target(triple, llvm.get_host_cpu_name(), tuple(host.flatten().split(",")))
    if level not in _LEVELS:
        raise unknown("CPU", level, _LEVELS, "FAKELOWP_CPU")
    if not triple.startswith("x86_64") or not all(map(host.get, _LEVELS[level])):
        raise Error(f"FAKELOWP_CPU is {level}, which this CPU cannot run")
    return Target(triple, level, tuple(f"+{name}" for name in _LEVELS[level]))
