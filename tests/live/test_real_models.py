"""Hugging Face's own code, unchanged, on small random models."""

import numpy as np
import pytest
import torch
import transformers

import fakelowp
from fakelowp.frontends.feeds import as_array
from tests.live.test_recording import no_export  # noqa: F401

IDS = torch.tensor([[5, 9, 2, 7, 3], [0, 0, 4, 8, 6]])
TEXT = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, pad_token_id=0, **sizes)
    return transformers.LlamaForCausalLM(config), TEXT, {}


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config), TEXT, {"decoder_input_ids": IDS[:, :2]}


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        vocab_size=50,
        num_mel_bins=8,
        d_model=32,
        max_source_positions=10,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0),
        begin_suppress_tokens=None,
    )
    sound = {"input_features": torch.randn(2, 8, 20).half()}
    return transformers.WhisperForConditionalGeneration(config), sound, {"decoder_input_ids": IDS[:, :2]}


@pytest.fixture(params=[llama, t5, whisper])
def case(request):
    torch.manual_seed(0)
    model, prompt, rest = request.param()
    return model.half().eval(), prompt, rest


@pytest.mark.filterwarnings("ignore")
def test_generation_gives_torchs_tokens(case):
    model, prompt, _ = case
    with fakelowp.emulate("h100") as device:
        got = model.generate(**prompt, max_new_tokens=4)
    assert torch.equal(got, model.generate(**prompt, max_new_tokens=4))
    assert device.emulated["aten.mm"]


@pytest.mark.usefixtures("no_export")
def test_a_graph_has_the_live_bits_and_the_cache(case):
    model, prompt, rest = case
    with torch.no_grad(), fakelowp.emulate("h100"):
        live = model(**prompt, **rest)
    got = fakelowp.run(model, prompt | rest, "emulator:h100")
    np.testing.assert_array_equal(got["logits"], as_array(live.logits, ""))
    assert any(name.endswith(".layers.0.keys") for name in got)


@pytest.mark.usefixtures("no_export")
def test_a_cache_is_an_input_too():
    model = llama()[0].eval()
    with torch.no_grad():
        _, (name, cache) = model(IDS[:1, :4]).items()
    step = {"input_ids": IDS[:1, 4:], name: cache}
    got = fakelowp.run(model, step, "emulator:fp32")["logits"]
    np.testing.assert_allclose(got, model(IDS[:1]).logits[:, 4:].detach(), atol=1e-6)
    assert cache.get_seq_length() == 4
    assert fakelowp.scan(model, step, "h100").error < 0.02
