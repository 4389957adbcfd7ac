"""Between NumPy and torch, for the types that only ml_dtypes has too."""

import numpy as np
import torch

from fakelowp.errors import Unsupported


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise Unsupported(f"torch has no {dtype.name}")
    return found


def to_tensor(array: np.ndarray, device: torch.device) -> torch.Tensor:
    bits = np.array(array, order="C").view(f"i{array.itemsize}")
    return torch.from_numpy(bits).view(torch_dtype(array.dtype)).to(device)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    bits = tensor.detach().cpu().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return np.array(bits.numpy(), order="C").view(str(tensor.dtype).removeprefix("torch."))
