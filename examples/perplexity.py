"""SmolLM2's perplexity in bf16, fp8, MXFP4 and NVFP4, on devices that run them.

    python examples/perplexity.py [TEXT_FILE [TOKENS]]

It needs torch, transformers and torchao, and downloads the model (270 MB) the first time.
"""

import math
import sys
import time
from pathlib import Path

import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.quantization import Float8Tensor, PerRow
from transformers import AutoModelForCausalLM, AutoTokenizer

import fakelowp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = """A river begins as rain that falls on high ground. Some of the water sinks into the
soil, and the rest runs downhill in small streams, which join to form larger ones. Near its
source the river is fast and cold, and it cuts a narrow valley into the rock. Lower down it
slows, and begins to drop the sand and mud that it has carried from the hills. Over thousands of
years these deposits build a wide, flat plain, where the soil is good for farming. That is why
so many of the world's oldest cities stand beside rivers. The water gave people something to
drink, a way to grow their crops, and a road on which to carry goods to the sea. But a river can
also be dangerous. After heavy rain, or when the snow melts in the spring, it may rise over its
banks and flood the fields and houses on either side.""".replace("\n", " ")


def nvfp4(w):
    quantised = NVFP4Tensor.to_nvfp4(w, per_tensor_scale=(whole := w.abs().max() / 2688))
    quantised.per_tensor_scale = None  # torchao would multiply the two scales first, which rounds otherwise
    return quantised.dequantize(torch.float32) * whole


# The device, the format of both operands, and torchao's values for a weight in that format.
RUNS = [
    ("h100", "bf16", None),
    ("h100", "e4m3@row", lambda w: Float8Tensor.from_hp(w, granularity=PerRow()).dequantize()),
    ("b200", "mxfp4", lambda w: MXTensor.to_mx(w, torch.float4_e2m1fn_x2, 32).dequantize(torch.float32)),
    ("b200", "nvfp4", nvfp4),
]


@torch.no_grad()
def main(path=None, count="512"):
    text = Path(path).read_text("utf-8") if path else TEXT
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, : int(count)]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    weights = [each.weight for each in model.model.modules() if isinstance(each, torch.nn.Linear)]
    print(f"{tokens.numel()} tokens\ndevice  format     perplexity  seconds  weights equal to torchao's")
    for device, format, theirs in RUNS:
        knobs = f",activations={format},weights={format},exempt=lm_head" if theirs else ""
        started = time.perf_counter()
        with fakelowp.emulate(device + knobs):
            logits = model(tokens).logits
        seconds = time.perf_counter() - started
        loss = torch.nn.functional.cross_entropy(logits[0, :-1].float(), tokens[0, 1:])
        same = theirs and sum((fakelowp.round(w, format) == theirs(w.float()).numpy()).all() for w in weights)
        equal = f"{same} of {len(weights)}" if theirs else ""
        print(f"{device:8}{format:11}{math.exp(loss):10.2f}{seconds:9.0f}  {equal}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:3])
