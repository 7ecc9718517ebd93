"""Every kind of head drafts from the logits that its oracle gives, on every back end.

A wrong head changes no answer and only looks slow, so nothing else would notice one.
"""

import random

import pytest

from support.backends import CUDA, ON_GPU
from support.checkpoints import HYBRID, VOCABULARY, random_model, save_model, tiny_config
from support.configs import DEEPSEEK, SMALL_GEMMA4
from support.drafting import assert_drafts_match, drafting_engine, record_drafts
from support.engines import make_request, run
from support.gguf_families import family_model
from support.heads import Assistant, DFlash, Eagle3, Mtp

SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
SLIDING_QWEN = SLIDING | {"use_sliding_window": True}
CLUSTERED = {"use_ordered_embeddings": True, "num_centroids": 16, "centroid_intermediate_top_k": 9}
SMALL = {"hidden_size": 64, "intermediate_size": 64}
HOT = 4.0  # At this temperature the shared noise makes even a random head right most of the time.


def target_of(**fields):
    return random_model(tiny_config(**fields))


def separate(kind, target_fields=None, style="speculators", **fields):
    def build(folder):
        oracle = kind(target_of(**target_fields or {}), **fields)
        options = {} if kind is Assistant else {"style": style}
        head = oracle.save(folder / "head", **options)
        return oracle, save_model(folder / "target", oracle.target), head

    return build


def own(family):
    def build(folder):
        oracle = Mtp(family_model(family, **SMALL))
        return oracle, oracle.add_to(save_model(folder, oracle.target)), None

    return build


HEADS = {
    "eagle3": separate(Eagle3, outputs=250, norm_before_residual=True, fc_norm=True),
    "eagle3 specforge": separate(Eagle3, style="specforge", taps=(1, 2), outputs=VOCABULARY),
    "eagle3 two qwen layers": separate(
        Eagle3,
        {"model_type": "gemma3_text", **SLIDING},
        layers={"model_type": "qwen3", "num_hidden_layers": 2, "attention_bias": True},
        own_input=True,
        norm_before_fc=True,
        norm_output=True,
    ),
    "eagle3 on a hybrid": separate(Eagle3, HYBRID),
    "eagle3 on latents": separate(Eagle3, DEEPSEEK),
    "dflash": separate(DFlash, outputs=250, layers=SLIDING_QWEN),
    "dflash two-way window": separate(DFlash, layers=SLIDING_QWEN, sliding_window_non_causal=True),
    "dflash specforge": separate(DFlash, HYBRID, style="specforge", block_size=6),
    "dspark": separate(DFlash, outputs=250, markov_rank=16),
    "dspark gated": separate(DFlash, style="specforge", markov_rank=16, markov_head_type="gated"),
    "assistant": separate(Assistant, SMALL_GEMMA4),
    "assistant clustered": separate(Assistant, SMALL_GEMMA4, **CLUSTERED),
    **{
        f"mtp {family}": own(family)
        for family in (
            "qwen3_5_text",
            "qwen3_5_moe_text",
            "deepseek_v3",
            "glm4_moe",
            "nemotron_h experts",
        )
    },
}
ON_ALL_BACKENDS = ["eagle3", "dspark", "assistant clustered", "mtp qwen3_5_text", "mtp deepseek_v3"]


def draft_and_compare(head, folder, name, overlaps, lengths=(29, 1), new_tokens=9, every=2):
    oracle, model, head_folder = HEADS[head](folder)
    graphs = {"batch_sizes": (2,), "token_counts": (8,)}
    engine = drafting_engine(
        model, f"{name}-float32", head_folder, overlaps=overlaps,
        max_step_tokens=24, max_running_sequences=2, graphs=graphs,
    )  # fmt: skip
    record = record_drafts(engine.runner)
    requests = [
        make_request(random.Random(n).choices(range(3, 300), k=n), new_tokens, HOT, seed=n)
        for n in lengths
    ]
    outputs = run(engine, *requests)
    assert engine.stats.accepted_drafts > 0
    assert_drafts_match(record, requests, outputs, oracle, every=every)


@pytest.mark.parametrize("head", HEADS)
def test_a_head_drafts_from_its_oracles_logits(head, tmp_path):
    overlaps = ON_GPU or list(HEADS).index(head) % 2 == 1
    draft_and_compare(head, tmp_path, "cuda" if ON_GPU else "cpu", overlaps, new_tokens=12)


@pytest.mark.skipif(ON_GPU, reason="these are the host's other back ends")
@pytest.mark.parametrize("head", ON_ALL_BACKENDS)
def test_a_head_drafts_the_same_on_the_reference(head, tmp_path):
    draft_and_compare(head, tmp_path, "reference", overlaps=False)


@pytest.mark.parametrize("head", ["mtp qwen3_5_text", "dspark"])
def test_a_head_drafts_the_same_in_cuda_graphs(head, tmp_path):
    draft_and_compare(head, tmp_path, CUDA, True, lengths=(13,), new_tokens=8, every=1)
