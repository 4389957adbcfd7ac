"""Runs torch's own database of operators and sample inputs, under `emulate("fp32")` and without.

`python -m tests.live.opinfo [SAMPLES] [NAME...]` prints the count that docs/pytorch.md gives.
"""

import itertools
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import fakelowp

ENTRIES = {
    entry.full_name: entry
    for entry in op_db
    if torch.float16 in entry.supported_dtypes("cpu") and not entry.has_nondeterministic_output
}


def called(entry, sample, convert=lambda x: x):
    torch.manual_seed(0)
    copied = lambda x: convert(x.clone() if x.layout != torch.strided or x.is_contiguous() else x)  # noqa: E731
    first, args, kwargs = tree_map_only(torch.Tensor, copied, (sample.input, sample.args, sample.kwargs))
    return tree_leaves(entry(first, *args, **kwargs))


def agrees(got, want):
    """To a few of fp16's last places at the scale of the result, with the same type and layout."""
    if not isinstance(want, torch.Tensor):
        return got == want or (got != got and want != want)
    if (got.dtype, got.shape, got.layout) != (want.dtype, want.shape, want.layout):
        return False
    if want.layout != torch.strided:
        got, want = got.to_dense(), want.to_dense()
    if not (want.is_floating_point() or want.is_complex()):
        return torch.equal(got, want)
    got, want = (x.to(torch.complex128 if x.is_complex() else torch.float64) for x in (got, want))
    scale = want.abs().nan_to_num(0, 0, 0).max().item() if want.numel() else 0
    return torch.allclose(got, want, 4e-3, 2e-3 * min(scale, 1e3) + 1e-4, equal_nan=True)


def is_near(got, wide):
    """torch's own half kernels round inside, so its result for the same values in float32 is right too."""
    return agrees(got, wide.to(got.dtype) if isinstance(wide, torch.Tensor) else wide)


def outcome(entry, samples):
    """ "agrees", "refused: ..." or "wrong: ..."."""
    torch.manual_seed(0)
    refusal = ""
    for number, sample in enumerate(itertools.islice(entry.sample_inputs("cpu", torch.float16), samples)):
        try:
            want = called(entry, sample)
        except Exception:  # torch cannot run its own sample
            continue
        try:
            with fakelowp.emulate("fp32"):
                got = called(entry, sample)
        except fakelowp.Unsupported as error:
            refusal = refusal or f"refused: {error}"
            continue
        if len(got) != len(want) or not all(map(agrees, got, want)):
            wide = called(entry, sample, lambda x: x.float() if x.dtype == torch.float16 else x)
            if len(got) != len(want) or not all(map(is_near, got, wide)):
                return f"wrong: sample {number}, {sample.summary()}"
    return refusal or "agrees"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    limit = int(sys.argv[1]) if sys.argv[1:] else None
    counts = dict.fromkeys(("agrees", "refused", "wrong"), 0)
    for name in sys.argv[2:] or ENTRIES:
        try:
            result = outcome(ENTRIES[name], limit)
        except Exception as error:
            result = f"wrong: {error!r}"
        counts[result.partition(":")[0]] += 1
        if result != "agrees":
            print(name, result[:240], flush=True)
    print(counts)
