"""Models that run through transformers' modules, against transformers' plain forward pass."""

import gc
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from prefixserve.configs.engine import EngineSettings
from prefixserve.workers.building.assembly import describe_models
from prefixserve.workers.building.weights import FreeMemory, StageWeights
from prefixserve.workers.models.architectures.registry import describe
from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from prefixserve.workers.models.generic.spec import GenericSpec, how_it_runs
from support.checkpoints import edited, save_model
from support.engines import ON_GPU, answer, make_request, run
from support.families import BACKENDS, assert_matches_transformers, has_same_bits_in_a_batch
from support.gguf_files import PROMPT, quick_engine
from support.shrunk import random_checkpoint_model, shrunk

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [*range(2, 10)], "factor": 16.0}
# Each family has something that the others lack.
FAMILIES = {
    "gpt2": {},  # transposed weights, and learned positions
    "cohere2": {},  # a scale on the logits, and sliding windows in some layers
    "vaultgemma": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "head_dim": 16},
    "olmoe": {},  # experts that the kernels run whole
    "gpt_oss": {"head_dim": 16},  # sinks, and experts with an activation of their own
    "minicpm3": {},  # keys and values of different sizes
    "marian": {"is_encoder_decoder": False},  # counts positions by itself
    "roberta": {"is_decoder": True},  # positions that begin at an offset, and a bias on the logits
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32},
}


def config_of(family, **changes):
    fields = shrunk(transformers.AutoConfig.for_model(family).to_dict())
    return transformers.AutoConfig.for_model(**fields | FAMILIES.get(family, {}) | changes)


def saved(folder, family, **changes):
    model = random_checkpoint_model(config_of(family, **changes))
    return save_model(folder, model), model


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("gpt2"), "gpt2")[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_and_are_independent_of_the_batch(family, tmp_path):
    folder, model = saved(tmp_path, family)
    engine = assert_matches_transformers(folder, oracle=model, model_impl="transformers")
    spec = describe(Checkpoint.open(folder), "transformers")
    assert "the same bits in any batch on the CPU" in how_it_runs(spec)
    assert BACKENDS[0] != "cpu" or has_same_bits_in_a_batch(engine)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_the_other_back_ends_match_transformers(backend, tmp_path):
    folder, model = saved(tmp_path, "olmoe", num_hidden_layers=1)
    assert_matches_transformers(folder, backend, model)


def test_chunked_attention_ends_the_context_and_complex_arithmetic_is_reported(tmp_path):
    fields = {"attention_chunk_size": 160, "floor_scale": 160, "head_dim": 16}
    folder, model = saved(tmp_path, "llama4_text", **fields)
    spec = describe(Checkpoint.open(folder))
    assert spec.context_tokens == 160
    assert "may vary with the batch, in complex arithmetic" in how_it_runs(spec)
    assert_matches_transformers(folder, oracle=model)


@pytest.mark.skipif(ON_GPU, reason="only the CPU gives these models the same bits in any batch")
def test_the_cache_and_draft_models_change_no_bit(gpt2, tmp_path):
    def scored(engine):
        [output] = run(engine, make_request(PROMPT, 12, 1.0, seed=3, logprobs=3))
        return output.prefill.cached_tokens, output.deltas

    plain = quick_engine(gpt2, speculation={"drafter": "none"})
    cached, expected = scored(plain)
    assert (cached, scored(plain)) == (0, (64, expected))
    draft = saved(tmp_path, "opt", vocab_size=330)[0]
    for drafter in (gpt2, draft):
        engine = quick_engine(gpt2, speculation={"drafter": "model", "draft_model": drafter})
        assert scored(engine)[1] == expected


def test_half_precision_weights_pass_verification(tmp_path):
    folder = save_model(tmp_path, random_checkpoint_model(config_of("olmoe")).bfloat16())
    assert len(answer(quick_engine(folder), PROMPT, 2).token_ids) == 2


@pytest.mark.skipif(ON_GPU, reason="only the CPU replays these models' steps")
@pytest.mark.parametrize("reads_values, module_runs", [(False, 3), (True, 12)])
def test_a_recurring_step_is_replayed_unless_it_reads_values(gpt2, reads_values, module_runs):
    engine = quick_engine(gpt2, speculation={"drafter": "none"})
    runs = []

    def hook(_, args):
        runs.append(args[0].tolist() if reads_values else None)

    engine.runner.decoder._flat.model.transformer.ln_f.register_forward_pre_hook(hook)
    answer(engine, PROMPT[:1], 12, min_tokens=12)
    assert len(runs) == module_runs


def test_sleep_frees_the_weights_without_the_garbage_collector(gpt2):
    engine = quick_engine(gpt2)
    expected = answer(engine, PROMPT)
    matrix = weakref.ref(engine.runner.decoder._flat.output_layer.weight.operations)
    gc.freeze()
    try:
        engine.free_memory(FreeMemory(["weights"], drops_weights=True))
    finally:
        gc.unfreeze()
    assert matrix() is None
    engine.on_all_ranks(StageWeights(None, "")).result()
    engine.switch_weights(None)
    assert answer(engine, PROMPT) == expected


def test_model_impl_chooses_the_way_and_the_two_ways_share_no_kv(tiny_model, gpt2):
    assert not isinstance(describe(Checkpoint.open(tiny_model)), GenericSpec)
    with pytest.raises(ModelError, match="architecture 'gpt2'; supported: llama"):
        describe(Checkpoint.open(gpt2), "native")
    native, forced = (quick_engine(tiny_model, model_impl=way) for way in ("auto", "transformers"))
    assert answer(native, PROMPT).token_ids == answer(forced, PROMPT).token_ids
    assert native.worker_info.worker_identity != forced.worker_info.worker_identity


@pytest.mark.parametrize(
    "family, changes, message",
    [
        ("mamba", {}, "layers of the type 'linear_attention'"),
        ("gpt_neo", {"attention_types": [[["global"], 4]]}, "does not use transformers' attention"),
        ("bert", {"is_decoder": False}, "neither causal nor a causal sliding window"),
        ("doge", {}, "builds its own attention mask"),
        ("bart", {}, "is an encoder-decoder model"),
        ("gpt2", {"architectures": ["GPT2ForTokenClassification"]}, "head of GPT2ForTokenClass"),
        ("llama4_text", {"floor_scale": 256, "attention_chunk_size": 512}, "ignores the positions"),
    ],
)
def test_what_cannot_be_paged_is_refused_by_name(family, changes, message, tmp_path):
    config_of(family, **changes).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=message):
        describe(Checkpoint.open(str(tmp_path)))


def test_a_module_that_mixes_tokens_is_refused(gpt2, monkeypatch):
    mlp = transformers.models.gpt2.modeling_gpt2.GPT2MLP
    monkeypatch.setattr(mlp, "forward", lambda _, x: x.cumsum(1))
    with pytest.raises(ModelError, match="mixes tokens outside attention"):
        describe(Checkpoint.open(gpt2))


def test_a_model_whose_plain_attention_differs_does_not_start(gpt2, monkeypatch):
    modeling = transformers.models.gpt2.modeling_gpt2
    plain = modeling.eager_attention_forward
    monkeypatch.setattr(
        modeling, "eager_attention_forward", lambda m, q, *rest, **kw: plain(m, 2 * q, *rest, **kw)
    )
    with pytest.raises(ModelError, match="differ from the plain forward pass's"):
        quick_engine(gpt2)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"transformer.h.1.ln_2.weight": None}, "lacks the tensor transformer.h.1.ln_2.weight"),
        ({"transformer.h.1.ln_3.weight": torch.ones(64)}, "has the tensor transformer.h.1.ln_3"),
        ({"transformer.ln_f.bias": torch.ones(3)}, r"ln_f.bias has the shape \(3,\)"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(gpt2, changes, message, tmp_path):
    folder = edited(gpt2, tmp_path)
    tensors = load_file(f"{gpt2}/model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        quick_engine(folder)


@pytest.mark.parametrize(
    "settings",
    [{"tensor_parallel_size": 2}, {"quantization": "q8_0"}, {"lora": {"folder": "adapters"}}],
)
def test_a_setting_that_needs_a_native_model_is_refused(gpt2, settings):
    with pytest.raises(ModelError, match=rf"GPT2LMHeadModel, and {next(iter(settings))}"):
        describe_models(EngineSettings(model=gpt2, **settings))


def test_a_models_own_code_is_never_run(gpt2, tmp_path):
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = edited(gpt2, tmp_path, auto_map=auto_map, attn_implementation="someone/kernel")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert answer(quick_engine(folder), PROMPT) == answer(quick_engine(gpt2), PROMPT)
    with pytest.raises(ModelError, match="neither native nor in transformers"):
        quick_engine(edited(gpt2, tmp_path, auto_map=auto_map, model_type="own"))
    assert not (tmp_path / "ran").exists()
