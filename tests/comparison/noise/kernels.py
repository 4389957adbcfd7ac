"""Right and faulty kernels at real sizes, written in torch as a GPU would run them.

scripts/benchmark-kernels judges them all. Those marked `aside` were first run after the criterion was tuned.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import fakelowp
from fakelowp.checking.closeness import examine_closeness


@dataclass(frozen=True)
class Family:
    reference: Callable
    shapes: tuple
    right: dict
    faulty: dict
    prepare: Callable = lambda *inputs: inputs
    aside: bool = False

    def inputs(self, dtype):
        random = torch.Generator().manual_seed(0)
        drawn = [torch.randn(shape, generator=random) for shape in self.shapes]
        return [each.to(dtype) for each in self.prepare(*drawn)]


def verdict(result, reference, *inputs, profile=None):
    finding = examine_closeness(result, reference, inputs, profile, None)
    return "wrong" if finding.failed else str(finding.verdict)


def wide(function, store=torch.Tensor.to):
    """Computes in fp32, and stores once."""
    return lambda *inputs: store(function(*(each.float() for each in inputs)), inputs[0].dtype)


def truncated(y, dtype):
    return (y.view(torch.int32) & -(2 ** (13 if dtype == torch.float16 else 16))).view(y.dtype).to(dtype)


def coarser(x, bits):
    """Rounded to a format with this many bits fewer than x has."""
    return ((x.view(torch.int16) + 2 ** (bits - 1)) & -(2**bits)).view(x.dtype)


def spoilt(kernel, where, change):
    def run(*inputs):
        y = kernel(*inputs)
        y[where] = change(y[where].float()).to(y.dtype)
        return y

    return run


def uneven(x):
    """Rows from 1/64 to 4 times as large."""
    return x * 2.0 ** (torch.arange(x.shape[-2]) % 9 - 6)[:, None]


def split_k(a, b, parts, narrow=False):
    total = 0
    for x, y in zip(a.chunk(parts, -1), b.chunk(parts, -2), strict=True):
        total = total + x.float() @ y.float()
        total = total.to(a.dtype) if narrow else total
    return total.to(a.dtype)


ONE_PRODUCT, PADDED = partial(split_k, parts=1), partial(F.conv2d, padding=1)


def tile_skips_terms(a, b, rows, columns, terms):
    y = a.float() @ b.float()
    y[rows, columns] -= a[rows, terms].float() @ b[terms, columns].float()
    return y.to(a.dtype)


def on_tensor_core(a, b):
    name = "fp16" if a.dtype == torch.float16 else "bf16"
    sums = fakelowp.matmul(a.float().numpy(), b.float().numpy(), profile=f"a100,format={name}")
    return torch.from_numpy(sums).to(a.dtype)


def flash(q, k, v, block=128, causal=None, scale=1.0, narrow="", rescales=True, keys=None):
    """Online softmax, with probabilities rounded for the second product."""
    dtype, (q, k, v) = q.dtype, (each.float() for each in (q, k, v))
    peak, total, out = torch.full((*q.shape[:-1], 1), -1e30), 0, 0
    for first in range(0, keys or k.shape[-2], block):
        span = slice(first, min(first + block, keys or k.shape[-2]))
        s = q @ k[..., span, :].mT * (scale * q.shape[-1] ** -0.5)
        if causal is not None:
            ahead = torch.arange(span.start, span.stop) > torch.arange(q.shape[-2])[:, None] + causal
            s = s.masked_fill(ahead, -torch.inf)
        new = torch.maximum(peak, s.amax(-1, keepdim=True))
        p, shrink = (s - new).exp(), (peak - new).exp()
        rounded = coarser(p.to(dtype), 5) if narrow == "p" else p.to(dtype)
        total = total * (shrink if rescales else 1) + p.sum(-1, keepdim=True)
        out, peak = out * shrink + rounded.float() @ v[..., span, :], new
        out = out.to(dtype).float() if narrow == "out" else out
    return (out / total).to(dtype)


def unfused_attention(q, k, v):
    scores = split_k(q, k.mT, 1) * q.shape[-1] ** -0.5
    return split_k(scores.softmax(-1), v, 1)


def narrow_sum(x, lanes):
    total = torch.zeros_like(x[..., :lanes])
    for part in x.split(lanes, -1):
        total = total + part
    return total.float().sum(-1, keepdim=True)


def layer_norm(x, g, b, eps=1e-5, outside=False, one_pass=False, count=None):
    part = x[..., :count]
    mean = part.mean(-1, keepdim=True)
    var = (part * part).mean(-1, keepdim=True) - mean * mean if one_pass else part.var(-1, False, True)
    return (x - mean) / (var.sqrt() + eps if outside else (var + eps).sqrt()) * g + b


def rms_norm(x, g, eps=1e-6, count=None):
    wide_x = x.float()
    return (wide_x * torch.rsqrt(wide_x[..., :count].pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype) * g


def mlp(x, w, b, v, activation=F.gelu, hidden=lambda h: h, product=ONE_PRODUCT):
    return product(hidden(activation(product(x, w) + b)), v)


def swiglu(x, gate, up, down, activation=F.silu, product=torch.matmul):
    return product(activation(product(x, gate)) * product(x, up), down)


def conv_block(x, w, b, conv=PADDED, activation=F.relu):
    return activation(conv(x, w, b) + x)


def rotary(x, angles, sign=1):
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - sign * second * sin, second * cos + sign * first * sin], -1)


def group_norm(x, g, b, groups=32, eps=1e-5):
    return F.silu(F.group_norm(x, groups, g, b, eps))


def decode(q, k, v, length=3000, shares=torch.repeat_interleave):
    """One query for each of 16 heads, which share 4 heads of a cache that is partly filled."""
    k, v = (shares(each, 4, 1) for each in (k, v))
    unused = torch.arange(k.shape[2]) >= length
    return (q @ k.mT / 8).masked_fill(unused, -torch.inf).softmax(-1) @ v


def entropy(x, count=None):
    return -(x.softmax(-1) * x.log_softmax(-1))[:, :count].sum(-1)


def depthwise(x, w, **options):
    return F.hardswish(F.conv2d(x, w, padding=2, groups=len(w), **options))


MATMUL, SOFTMAX = wide(torch.matmul), wide(lambda x: x.softmax(-1))
LAYER_NORM, SDPA = wide(layer_norm), F.scaled_dot_product_attention

FAMILIES = {
    "product of 4,096 terms": Family(
        lambda a, b: a @ b,
        ((144, 4096), (4096, 192)),
        {"fp32 sums": MATMUL, "split in 8": partial(split_k, parts=8), "a tensor core": on_tensor_core},
        {
            "partial sums of 128 in half": partial(split_k, parts=32, narrow=True),
            "4 splits joined in half": partial(split_k, parts=4, narrow=True),
            "the last term dropped": lambda a, b: MATMUL(a[:, :-1], b[:-1]),
            "truncated": wide(torch.matmul, truncated),
            "an operand loses 2 bits": lambda a, b: MATMUL(a, coarser(b, 2)),
            "one tile skips 8 terms": partial(
                tile_skips_terms, rows=slice(32, 48), columns=slice(64, 80), terms=slice(8)
            ),
            "one small row 3% off": spoilt(MATMUL, 9, lambda y: y * 1.03),
        },
        lambda a, b: (uneven(a), b / 64),
    ),
    "attention over 1,024 keys": Family(
        lambda q, k, v: SDPA(q, k, v),
        ((1, 2, 128, 64), (1, 2, 1024, 64), (1, 2, 1024, 64)),
        {"torch's": SDPA, "flash": flash, "unfused": unfused_attention},
        {
            "the last key dropped": partial(flash, keys=1023),
            "the scale 3% off": partial(flash, scale=1.03),
            "the sum not rescaled": partial(flash, rescales=False),
            "probabilities lose 5 bits": partial(flash, narrow="p"),
            "the output summed in half": partial(flash, block=2, narrow="out"),
            "one tile 10% off": spoilt(flash, (0, 1, slice(16, 32), slice(16)), lambda y: y * 1.1),
        },
    ),
    "layer norm of 4,096": Family(
        lambda x, g, b: F.layer_norm(x, x.shape[-1:], g, b),
        ((63, 4096), (4096,), (4096,)),
        {
            "torch's": lambda x, g, b: F.layer_norm(x, x.shape[-1:], g, b),
            "one pass": wide(partial(layer_norm, one_pass=True)),
        },
        {
            "epsilon 1e-6, which shows in small rows": wide(partial(layer_norm, eps=1e-6)),
            "epsilon outside the root": wide(partial(layer_norm, outside=True)),
            "statistics miss the last 64": wide(partial(layer_norm, count=-64)),
            "truncated": wide(layer_norm, truncated),
        },
        lambda x, g, b: (uneven(x), 1 + g / 8, b / 8),
    ),
    "RMS norm of 4,096": Family(
        rms_norm,
        ((63, 4096), (4096,)),
        {"as written": rms_norm, "fused": wide(rms_norm)},
        {
            "epsilon 1e-5, which shows in small rows": wide(partial(rms_norm, eps=1e-5)),
            "squares summed in 8 half lanes": lambda x, g: (
                x * torch.rsqrt(narrow_sum(x * x, 8) / 4096 + 1e-6) * g
            ).to(x.dtype),
            "statistics of the first half": wide(partial(rms_norm, count=2048)),
        },
        lambda x, g: (uneven(x), 1 + g / 8),
    ),
    "softmax of 4,096": Family(
        lambda x: x.softmax(-1),
        ((64, 4096),),
        {
            "torch's": lambda x: x.softmax(-1),
            "steps in half": lambda x: (e := (x - x.amax(-1, True)).exp()) / e.sum(-1, True),
        },
        {
            "summed in 4 half lanes": lambda x: ((e := (x - x.amax(-1, True)).exp()) / narrow_sum(e, 4)).to(
                x.dtype
            ),
            "the sum misses 64": wide(lambda x: x.exp() / x[:, 64:].exp().sum(-1, True)),
            "small ones flushed": lambda x: F.threshold(SOFTMAX(x), 6.1e-5, 0),
            "one row 3% off": spoilt(SOFTMAX, 5, lambda y: y * 1.03),
        },
    ),
    "MLP": Family(
        lambda x, w, b, v: F.gelu(x @ w + b) @ v,
        ((64, 512), (512, 2048), (2048,), (2048, 512)),
        {"unfused": mlp, "fused": wide(mlp)},
        {
            "a sigmoid for Gelu": partial(mlp, activation=lambda h: h * torch.sigmoid(1.702 * h)),
            "hidden values lose 4 bits": partial(mlp, hidden=partial(coarser, bits=4)),
            "sums of 16 in half": partial(mlp, product=lambda a, b: split_k(a, b, len(b) // 16, True)),
            "one hidden unit lost": partial(mlp, hidden=lambda h: h.index_fill(1, torch.tensor(7), 0)),
        },
        lambda x, w, b, v: (x, w / 22, b / 8, v / 45),
    ),
    "causal attention, heads of 128": Family(
        lambda q, k, v: SDPA(q, k, v, is_causal=True),
        ((1, 2, 384, 128),) * 3,
        {"torch's": partial(SDPA, is_causal=True), "flash": partial(flash, block=64, causal=0)},
        {
            "it sees one key ahead": partial(flash, causal=1),
            "the scale of heads of 120": partial(flash, causal=0, scale=(128 / 120) ** 0.5),
            "the last row is stale": spoilt(partial(flash, causal=0), (0, 1, -1), lambda y: y.roll(1)),
        },
        aside=True,
    ),
    "SwiGLU": Family(
        swiglu,
        ((48, 768), (768, 1024), (768, 1024), (1024, 768)),
        {"unfused": partial(swiglu, product=ONE_PRODUCT), "fused": wide(swiglu)},
        {
            "Gelu for SiLU": wide(partial(swiglu, activation=F.gelu)),
            "products truncated": partial(swiglu, product=wide(torch.matmul, truncated)),
            "a tile of small rows is zero": spoilt(
                wide(swiglu), (slice(0, 48, 9), slice(64)), lambda y: y * 0
            ),
        },
        lambda x, *weights: (uneven(x) * 4, *(w / 28 for w in weights)),
        aside=True,
    ),
    "convolution block": Family(
        conv_block,
        ((1, 64, 28, 28), (64, 64, 3, 3), (64,)),
        {"fused": wide(conv_block), "unfused": partial(conv_block, conv=wide(PADDED))},
        {
            "the border repeats": wide(
                partial(conv_block, conv=lambda x, w, b: F.conv2d(F.pad(x, [1] * 4, "replicate"), w, b))
            ),
            "one bias lost": wide(lambda x, w, b: conv_block(x, w, b.index_fill(0, torch.tensor(63), 0))),
            "weights lose 3 bits": lambda x, w, b: wide(conv_block)(x, coarser(w, 3), b),
        },
        lambda x, w, b: (x, w / 24, b / 8),
        aside=True,
    ),
    "log-softmax of 32,000": Family(
        lambda x: x.log_softmax(-1),
        ((8, 32000),),
        {
            "torch's": lambda x: x.log_softmax(-1),
            "in one subtraction": wide(lambda x: x - x.logsumexp(-1, True)),
        },
        {
            "the last 3,000 left out": wide(lambda x: x - x[:, :-3000].logsumexp(-1, True)),
            "truncated": wide(lambda x: x.log_softmax(-1), truncated),
        },
        lambda x: (2 * x,),
        aside=True,
    ),
    "rotary embedding": Family(
        rotary,
        ((8, 256, 128), (256, 64)),
        {"unfused": rotary, "fused": wide(rotary)},
        {
            "turned the other way": wide(partial(rotary, sign=-1)),
            "angles lose 2 bits": lambda x, angles: wide(rotary)(x, coarser(angles, 2)),
        },
        lambda x, angles: (x, 3 * angles),
        aside=True,
    ),
    "group norm and SiLU": Family(
        group_norm,
        ((1, 128, 32, 32), (128,), (128,)),
        {"torch's": group_norm, "fused": wide(group_norm)},
        {
            "16 groups": wide(partial(group_norm, groups=16)),
            "epsilon 0.03": wide(partial(group_norm, eps=0.03)),
            "one tile is shifted": spoilt(group_norm, (0, 77, slice(16), slice(16)), lambda y: y + 0.03),
        },
        lambda x, g, b: (x + 1, 1 + g / 8, b / 8),
        aside=True,
    ),
    "decoding over 4,096 keys": Family(
        decode,
        ((1, 16, 1, 64), (1, 4, 4096, 64), (1, 4, 4096, 64)),
        {"unfused": decode, "fused": wide(decode)},
        {
            "it reads to the end of a block": wide(partial(decode, length=3008)),
            "heads are shared in turn": wide(partial(decode, shares=lambda x, n, _: x.repeat(1, n, 1, 1))),
            "the cache loses 4 bits": lambda q, k, v: wide(decode)(q, k, coarser(v, 4)),
        },
        aside=True,
    ),
    "entropy of 8,192": Family(
        entropy,
        ((32, 8192),),
        {"unfused": entropy, "fused": wide(entropy)},
        {
            "the last 256 left out": wide(partial(entropy, count=-256)),
            "one row 10% off": spoilt(wide(entropy), 3, lambda y: y * 1.1),
        },
        aside=True,
    ),
    "depthwise convolution": Family(
        depthwise,
        ((1, 96, 28, 28), (96, 1, 5, 5)),
        {"fused": wide(depthwise)},
        {
            "one filter is mirrored": wide(lambda x, w: depthwise(x, torch.cat([w[:-1], w[-1:].flip(3)]))),
            "inputs lose 3 bits": lambda x, w: wide(depthwise)(coarser(x, 3), w),
            "the last column is zero": spoilt(wide(depthwise), (..., -1), lambda y: y * 0),
        },
        lambda x, w: (x, w / 5),
        aside=True,
    ),
}
