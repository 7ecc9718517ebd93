"""Keys that real GGUF files have or get wrong, read as llama.cpp and Ollama read them."""

import asyncio

import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType, TokenType

from prefixserve.router.frontend.conversation import Conversation, Message
from prefixserve.router.frontend.options.options import Caller, Options
from prefixserve.workers.models.architectures.registry import describe
from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from prefixserve.workers.models.layers.mixers.attention import Attention
from prefixserve.workers.models.tensor_names import check_tensor_names
from support.api_server import generating_model
from support.checkpoints import CHAT_TEMPLATE, tiny_config
from support.gguf_files import quick_engine
from support.gguf_samples import sample, tokenizer_keys

BOS = 0  # which the chat template does not write
YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 512}


@pytest.fixture
def write(tmp_path):
    def write(family, keys, tensors=None):
        return sample(family).changed(keys, tensors).write(tmp_path / "model.gguf")

    return write


def attentions(file):
    return [m for m in describe(Checkpoint.open(file)).modules() if isinstance(m, Attention)]


def transformers_rotary(file, **parameters):
    """The frequencies and the amplitude that a config with these parameters gives."""
    config = Checkpoint.open(file).config
    parameters["rope_theta"] = config.rope_parameters["rope_theta"]
    original = tiny_config(head_dim=config.head_dim, rope_parameters=parameters)
    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(original)
    return pytest.approx(rotary.inv_freq.tolist()), pytest.approx(rotary.attention_scaling)


@pytest.mark.parametrize(
    ("asked", "template_start", "count"),
    [(True, "", 1), (True, "{{ bos_token }}", 1), (False, "", 0)],
)
def test_a_chat_has_exactly_the_start_token_that_the_file_asks_for(
    asked, template_start, count, write
):
    keys = {"tokenizer.ggml.add_bos_token": asked, "tokenizer.ggml.bos_token_id": BOS}
    file = write("mistral", keys | {"tokenizer.chat_template": template_start + CHAT_TEMPLATE})
    chat = Conversation(messages=[Message(role="user", content="Hi")])
    tokens = asyncio.run(generating_model(file, None).tokenize_chat(chat, Options(), Caller()))
    assert tokens[: count + 1] == [BOS] * count + [1]


def test_gemma_4_gets_its_start_token_whatever_the_file_says(write):
    file = write("gemma4_text", {"tokenizer.ggml.add_bos_token": False})
    assert Checkpoint.open(file).tokenizer.encode("Hi")[0] == 1


def test_an_end_token_typed_as_normal_text_ends_an_answer_and_is_one_token(write):
    types = list(tokenizer_keys()["tokenizer.ggml.token_type"])
    types[2] = int(TokenType.NORMAL)
    keys = {"tokenizer.ggml.token_type": types, "tokenizer.ggml.eos_token_id": 0}
    checkpoint = Checkpoint.open(write("mistral", keys))
    assert checkpoint.eos_token_ids == (0, 2)
    assert checkpoint.tokenizer.encode("<|im_end|>") == [2]


@pytest.mark.parametrize(
    ("keys", "factor"),
    [
        ({"scale_linear": 4.0}, 4.0),
        ({"scaling.factor": 4.0}, 4.0),
        ({"scaling.type": "linear", "scale_linear": 2.0}, 2.0),
        ({"scaling.type": "none", "scaling.factor": 4.0}, 1.0),
        ({"scaling.type": "linear"}, 1.0),
        ({"scaling.factor": 0.0}, 1.0),
    ],
)
def test_a_rotary_factor_with_no_type_is_linear(keys, factor, write):
    file = write("mistral", {f"llama.rope.{key}": value for key, value in keys.items()})
    rotary = attentions(file)[0].rotary
    expected = transformers_rotary(file, rope_type="linear", factor=factor)
    assert (list(rotary.frequencies), rotary.amplitude) == expected


@pytest.mark.parametrize(
    "original",
    [{"attn_factor": 0.8782488562869419}, {"attn_factor": 1.0}, {"attention_factor": 1.3}],
)
def test_yarn_has_the_amplitude_of_the_config_that_was_converted(original, write):
    [value] = original.values()  # the converter writes either field under one key
    keys = YARN | {"yarn_attn_factor": value}
    file = write("mistral", {f"llama.rope.scaling.{key}": each for key, each in keys.items()})
    rotary = attentions(file)[0].rotary
    expected = transformers_rotary(
        file, rope_type="yarn", factor=4.0, original_max_position_embeddings=512, **original
    )
    assert (list(rotary.frequencies), rotary.amplitude) == expected


@pytest.mark.parametrize(("context", "factor"), [(32768, 1), (131072, 8)])
def test_ollamas_gemma_3_has_its_rotary_bases_and_no_soft_cap(context, factor, write):
    keys = dict.fromkeys(("freq_base", "freq_base_swa", "scaling.type", "scaling.factor"))
    keys |= {"global.freq_base": 1e6, "local.freq_base": 2e4}
    keys = {f"gemma3.rope.{key}": value for key, value in keys.items()}
    keys |= {"gemma3.final_logit_softcapping": 30.0, "gemma3.context_length": context}
    local, *_, full = attentions(write("gemma3_text", keys))
    exponents = torch.arange(0, full.heads.size, 2) / full.heads.size
    assert list(local.rotary.frequencies) == pytest.approx((2e4**-exponents).tolist(), rel=1e-5)
    expected = (1e6**-exponents / factor).tolist()
    assert list(full.rotary.frequencies) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("family", ["mistral", "mixtral", "ministral3", "qwen2", "qwen3_moe"])
@pytest.mark.parametrize(
    ("pattern", "windows"), [(None, [16, 16]), (2, [16, None]), ([False, True], [None, 16])]
)
def test_a_files_sliding_window_is_used(family, pattern, windows, write):
    at = sample(family).metadata["general.architecture"] + ".attention.sliding_window"
    file = write(family, {at: 16, f"{at}_pattern": pattern})
    assert [attention.window for attention in attentions(file)] == windows


def test_a_tensor_of_another_family_is_refused_by_name(write):
    norm = np.ones(64, np.float32), GGMLQuantizationType.F32
    file = write("mistral", {}, {"blk.1.attn_q_norm.weight": norm})
    with pytest.raises(ModelError, match=r"blk\.1\.attn_q_norm\.weight, which"):
        quick_engine(file)


def test_gemma_4_may_keep_keys_in_layers_that_share_another_layers(write):
    tensors = sample("gemma4_text small").tensors
    spare = {f"blk.3.{n}.weight": tensors[f"blk.1.{n}.weight"] for n in ("attn_k", "attn_k_norm")}
    checkpoint = Checkpoint.open(write("gemma4_text small", {}, spare))
    check_tensor_names(checkpoint, describe(checkpoint))
