"""A file as Ollama's converter writes it gives the logprobs that llama.cpp gives for its own."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from support.backends import backend
from support.checkpoints import VOCABULARY
from support.engines import answer
from support.gguf_files import GgufContent, quick_engine
from support.gguf_samples import SAMPLE_PROMPT, records, sample

TENSOR = np.ones((4, 4), np.float32), GGMLQuantizationType.F32
TOWER = {"v.blk.0.attn_q.weight": TENSOR, "mm.mm_input_projection.weight": TENSOR}
# For each family: the text that differs in Ollama's names, and the keys that its files lack.
DIFFERENCES = {
    "gpt_oss": (
        {"gpt-oss": "gptoss", "attn_output": "attn_out", "attn_sinks.weight": "attn_sinks"}
        | {"post_attention_norm": "ffn_norm"},
        ("rope.scaling.type", "expert_feed_forward_length", "ggml.pre"),
    ),
    "gemma3_text": ({}, ("rope.scaling.type", "rope.scaling.factor", "layer_norm_rms_epsilon")),
    "gemma4_text": ({"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}, ()),
    "ministral3": (
        {"attention.temperature_scale": "rope.scaling_beta", "yarn_beta": "beta"}
        | {"yarn_log_multiplier": "mscale_all_dim"},
        ("ggml.pre",),
    ),
    "qwen3_vl_text": ({}, ("rope.dimension_sections", "n_deepstack_layers")),
    "qwen3_5_moe_text": ({"ssm_dt.bias": "ssm_dt"}, ()),
}


def as_ollama_writes(family):
    renames, lacking = DIFFERENCES[family]

    def renamed(name):
        for ours, theirs in renames.items():
            name = name.replace(ours, theirs)
        return name

    content = sample(family)
    keys = {renamed(key): x for key, x in content.metadata.items() if not key.endswith(lacking)}
    keys["general.architecture"] = renamed(keys["general.architecture"])
    if family == "gemma3_text":
        keys["gemma3.context_length"] = 131072  # which implies the scaling
    tensors = {renamed(name): tensor for name, tensor in content.tensors.items()}
    return GgufContent(keys, tensors | ({} if family == "gpt_oss" else TOWER))


@pytest.mark.parametrize("family", DIFFERENCES)
def test_its_text_model_is_served(family, tmp_path):
    file = as_ollama_writes(family).write(tmp_path / "sha256-0123")
    engine = quick_engine(file, backend("cpu-float32"), max_context_tokens=256)
    ours = dict(answer(engine, SAMPLE_PROMPT, 1, logprobs=VOCABULARY).logprobs[0].top)
    expected = {int(id): logprob for id, logprob in records()[family]["logprobs"].items()}
    assert {id: ours[id] for id in expected} == pytest.approx(expected, abs=5e-3)


def test_a_tower_in_an_architecture_whose_differences_are_unknown_is_refused(tmp_path):
    file = sample("qwen2").changed(tensors=TOWER).write(tmp_path / "blob")
    with pytest.raises(ModelError, match=r"has the tensor v\.blk\.0\.attn_q\.weight"):
        Checkpoint.open(file).config  # noqa: B018


def test_the_first_gptoss_files_are_refused(tmp_path):
    content = as_ollama_writes("gpt_oss").changed(tensors={"blk.0.ffn_gate_up_exps.weight": TENSOR})
    with pytest.raises(ModelError, match="first gptoss files, with interleaved experts"):
        Checkpoint.open(content.write(tmp_path / "blob"))
