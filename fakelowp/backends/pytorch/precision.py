"""torch's process-wide switches that trade precision for speed: set for a run, and then put back."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch

from fakelowp.backends.runtime import Shortcuts

# Read by cuBLAS, cuDNN and oneDNN themselves when they load, so they can only be recorded.
_ENVIRONMENT = ("NVIDIA_TF32_OVERRIDE", "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")
_MATMUL = "float32_matmul_precision"
_SDPA = "cuda.allow_fp16_bf16_reduction_math_sdp"
_lock = threading.RLock()
# Importing torch's own test utilities freezes the switches for all but those who put them back.
_unfrozen = getattr(torch.backends, "__allow_nonbracketed_mutation")


class TorchSettings:
    """The settings are named by their paths under `torch.backends`."""

    def __init__(self, shortcuts: Shortcuts) -> None:
        cuda = "tf32" if shortcuts.tf32 else "ieee"
        onednn = "bf16" if shortcuts.bf16_products else cuda
        self._settings: dict[str, Any] = {
            # These two older switches overwrite the newer ones, and torch raises if they disagree with them.
            _MATMUL: "medium" if shortcuts.bf16_products else "high" if shortcuts.tf32 else "highest",
            "cudnn.allow_tf32": shortcuts.tf32,
            "cuda.matmul.fp32_precision": cuda,
            "cudnn.conv.fp32_precision": cuda,
            "cudnn.rnn.fp32_precision": cuda,
            "mkldnn.matmul.fp32_precision": onednn,
            "mkldnn.conv.fp32_precision": onednn,
            "cuda.matmul.allow_fp16_reduced_precision_reduction": shortcuts.reduced_reduction,
            "cuda.matmul.allow_bf16_reduced_precision_reduction": shortcuts.reduced_reduction,
            "cuda.matmul.allow_fp16_accumulation": shortcuts.fp16_accumulation,
            _SDPA: shortcuts.reduced_reduction,
        }

    def record(self) -> dict[str, str]:
        environment = {name: os.environ[name] for name in _ENVIRONMENT if name in os.environ}
        return {name: str(value).lower() for name, value in self._settings.items()} | environment

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        with _lock, torch.autocast(device.type, enabled=False):
            saved = {}
            for name in self._settings:
                with suppress(RuntimeError):  # an older switch cannot be read once a newer one overrides it
                    saved[name] = _read(name)
            try:
                for name in saved:
                    _write(name, self._settings[name])
                yield
            finally:
                for name, value in saved.items():
                    _restore(name, value)


def _read(name: str) -> Any:
    if name == _MATMUL:
        return torch.get_float32_matmul_precision()
    if name == _SDPA:
        return torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    owner, attribute = _place(name)
    value = getattr(owner, attribute)
    # Forbidding split-K, where torch can, is the second half of the same setting.
    return value if getattr(owner, f"{attribute}_split_k", True) else (value, False)


def _write(name: str, value: Any) -> None:
    if name == _MATMUL:
        torch.set_float32_matmul_precision(value)
    elif name == _SDPA:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(value)
    else:
        with _unfrozen():
            setattr(*_place(name), value)


def _restore(name: str, value: Any) -> None:
    if name.endswith(".fp32_precision"):
        _write(name, "none")  # it reads as its parent's value, and should go on following that if it did
        if _read(name) == value:
            return
    _write(name, value)


def _place(name: str) -> tuple[Any, str]:
    path, _, attribute = name.rpartition(".")
    return attrgetter(path)(torch.backends), attribute
