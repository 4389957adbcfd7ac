"""Fetches public models from Hugging Face and exports them, for tests and benchmarks.

Exports are kept under ~/.cache/fakelowp-models, so each is made once.
"""

import fcntl
import os
import shutil
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx.version_converter

from fakelowp.frontends.tensor_files import read_tensors, write_tensors

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fakelowp-models"
TEXT = "translate English to German: The house is wonderful, and the garden behind it is even better."


def resnet18():
    """timm's weights in a module of our own, since timm would bring a torch of its own."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch import nn

    class Block(nn.Module):
        def __init__(self, before, after):
            super().__init__()
            stride = after // before
            self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
            self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
            shortcut = nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
            self.downsample = nn.Sequential(*(shortcut if stride > 1 else ()))

        def forward(self, x):
            return torch.relu(self.bn2(self.conv2(torch.relu(self.bn1(self.conv1(x))))) + self.downsample(x))

    class ResNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
            self.layer1, self.layer2, self.layer3, self.layer4 = (
                nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
                for width in (64, 128, 256, 512)
            )
            self.fc = nn.Linear(512, 1000)

        def forward(self, image):
            x = torch.max_pool2d(torch.relu(self.bn1(self.conv1(image))), 3, 2, 1)
            return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))

    module = ResNet()
    module.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return module.eval()


def _tokens(repository, names):
    from transformers import AutoTokenizer

    encoded = AutoTokenizer.from_pretrained(repository)(TEXT, return_tensors="np")
    return {name: encoded[name].astype(np.int64) for name in names}


def _export(module, feeds, path, **options):
    import torch

    tensors = tuple(map(torch.from_numpy, feeds.values()))
    names = {"input_names": list(feeds), "output_names": ["output"]}
    torch.onnx.export(module.eval(), tensors, path, verbose=False, **names, **options)
    return feeds


def _export_transformer(kind, repository, path, **arguments):
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = getattr(transformers, kind).from_pretrained(repository, attn_implementation="eager")

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids=input_ids, attention_mask=attention_mask, **arguments)[0]

    return _export(FirstOutput(), _tokens(repository, ["input_ids", "attention_mask"]), path)


def _make_minilm(path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    feeds = _tokens(
        "sentence-transformers/all-MiniLM-L6-v2", ["input_ids", "attention_mask", "token_type_ids"]
    )
    return {
        name: np.pad(array, ((0, 0), (0, 4))) for name, array in feeds.items()
    }  # so that the mask matters


def _make_resnet18(path):
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    return _export(resnet18(), {"image": image}, path, optimize=False)  # BatchNorm stays, as torch runs it


def t5_feeds(pairs):
    """Inputs of the whole t5-small, for each prompt and its answer."""
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained("google-t5/t5-small")
    return [
        {
            **tokens(prompt, return_tensors="np"),
            "decoder_input_ids": np.array([[0, *tokens(answer).input_ids]]),
        }
        for prompt, answer in pairs
    ]


def _make_t5(path):
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            kind = transformers.T5ForConditionalGeneration
            self.model = kind.from_pretrained("google-t5/t5-small", attn_implementation="eager")

        def forward(self, input_ids, attention_mask, decoder_input_ids):
            return self.model(input_ids, attention_mask, decoder_input_ids, use_cache=False).logits

    (feeds,) = t5_feeds([(TEXT, "Das Haus ist wunderbar, und der Garten dahinter ist noch besser.")])
    lengths = [{1: "prompt"}, {1: "prompt"}, {1: "answer"}]
    return _export(Logits(), feeds, path, dynamic_shapes=lengths, external_data=False)


_MAKERS = {
    "flan-t5-small": lambda path: _export_transformer("T5EncoderModel", "google/flan-t5-small", path),
    "distilgpt2": lambda path: _export_transformer(
        "GPT2LMHeadModel", "distilbert/distilgpt2", path, use_cache=False
    ),
    "minilm": _make_minilm,
    "resnet18": _make_resnet18,
}
NAMES = tuple(_MAKERS)
_MAKERS["t5-small"] = _make_t5  # only `fix` is tested on it


def _from_minilm(change):
    """A maker of what one of ONNX Runtime's tools turns MiniLM into."""

    def make(path):
        source, feeds = real_model("minilm")
        change(str(source), str(path), feeds)
        return feeds

    return make


def _dynamic(source, target, feeds):
    from onnxruntime.quantization import quantize_dynamic

    # Signed weights of 8 bits saturate ONNX Runtime's sums on a CPU without VNNI.
    quantize_dynamic(source, target, reduce_range=True)


def _static(source, target, feeds):
    from onnxruntime.quantization import quantize_static

    reader = SimpleNamespace(get_next=partial(next, iter([feeds]), None))
    quantize_static(source, target, reader, op_types_to_quantize=["MatMul"], reduce_range=True)


def _four_bits(source, target, feeds):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.version_converter.convert_version(onnx.load(source), 21)  # the first with int4
    quantiser = MatMulNBitsQuantizer(model, block_size=32, op_types_to_quantize=("MatMul", "Gather"))
    quantiser.process()
    quantiser.model.save_model_to_file(target)


def _fused(source, target, feeds):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(source, "bert", num_heads=12, hidden_size=384, opt_level=1).save_model_to_file(target)


def _make_piper(path):
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), path)
    phonemes = np.array([[1, 0, 20, 0, 59, 0, 24, 0, 27, 0, 100, 0, 2]])
    # The first and last scales are those of its noise, which no two runtimes draw alike.
    return {"input": phonemes, "input_lengths": np.array([phonemes.size]), "scales": np.float32([0, 1, 0])}


def _make_silero(file, path):
    shutil.copyfile(distribution("silero-vad").locate_file(f"silero_vad/data/{file}.onnx"), path)
    random = np.random.default_rng(0)
    sound = np.float32(0.3 * np.sin(np.arange(3 * 576) / 13) ** 3 + random.normal(0, 0.02, 3 * 576)).reshape(
        3, -1
    )
    state = np.float32(random.normal(0, 0.1, (2, 3, 128)))
    if "sequence" in file:
        return {"input": sound, "h": state[:1, :1], "c": state[1:, :1]}
    return {"input": sound, "state": state, "sr": np.array(16000)}


_SILERO = ("silero_vad", "silero_vad_16k_op15", "silero_vad_16k_sequence")
DEPLOYED = {
    "minilm-dynamic": _from_minilm(_dynamic),
    "minilm-qdq": _from_minilm(_static),
    "minilm-4-bit": _from_minilm(_four_bits),
    "minilm-fused": _from_minilm(_fused),
    "piper": _make_piper,
    **{file: partial(_make_silero, file) for file in _SILERO},
}
_MAKERS |= DEPLOYED


def real_model(name):
    """The path of the model's ONNX file, and inputs for it, which lie beside it in inputs.npz."""
    folder = CACHE / name
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "inputs.npz").exists():  # written last, so an interrupted export starts again
            write_tensors(folder / "inputs.npz", _MAKERS[name](folder / "model.onnx"))
    return folder / "model.onnx", read_tensors(folder / "inputs.npz")
