"""Weight updates and sleep on real engines. The oracle is a fresh engine on the same files."""

import shutil
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from prefixserve.deploy.llm import LLM, LoRARequest, SamplingParams
from support.adapters import save_adapter
from support.checkpoints import HYBRID, edited, save_tiny_model
from support.gguf_samples import sample
from support.images import noise
from support.vision_families import vision_family

pytestmark = pytest.mark.usefixtures("no_calibration")

PROMPT = list(range(5, 75))
PARAMS = SamplingParams(max_tokens=12, seed=3, logprobs=2, ignore_eos=True)


def make_llm(model, **settings):
    return LLM(model, **{"device": "cpu", "threads": 1, "kv_cache_gb": 0.02} | settings)


def rollout(llm):
    [output] = llm.generate({"prompt_token_ids": PROMPT}, PARAMS, use_tqdm=False)
    return output


def bits(output):
    return output.outputs[0].token_ids, output.outputs[0].logprobs


def fresh(model, **settings):
    with make_llm(model, **settings) as llm:
        return bits(rollout(llm))


@pytest.fixture(scope="module")
def expected(two_models):
    return [fresh(model) for model in two_models]


def test_an_update_equals_a_fresh_engine_and_no_tier_gives_a_stale_hit(
    two_models, expected, tmp_path
):
    tiers = {"kv_host_gb": 0.01, "kv_disk": {"path": str(tmp_path / "kv")}}
    with make_llm(two_models[0], **tiers) as llm:
        first_version = llm.model_version
        rollout(llm)
        assert rollout(llm).num_cached_tokens == 64
        llm.update_weights(two_models[1], weight_version="step-1")
        output = rollout(llm)
        assert (bits(output), output.num_cached_tokens) == (expected[1], 0)
        assert expected[0] != expected[1]
        [span] = output.outputs[0].weight_versions
        assert (span.version, span.model_version, span.end) == ("step-1", llm.model_version, 12)
        llm.update_weights(two_models[0])
        assert (bits(rollout(llm)), llm.model_version) == (expected[0], first_version)


def test_an_update_and_deep_sleep_free_the_weights(two_models):
    with make_llm(two_models[0]) as llm:
        rollout(llm)
        engine = llm._local.generator.loop._engine
        old = weakref.ref(engine.runner.decoder.layers[0])
        llm.update_weights(two_models[1])
        assert old() is None
        new = weakref.ref(engine.runner.decoder.layers[0])
        llm.sleep(2)
        assert new() is None


def test_named_tensors_replace_only_themselves(two_models, expected):
    tensors = load_file(Path(two_models[1], "model.safetensors"))
    names = sorted(tensors)
    with make_llm(two_models[0]) as llm:
        llm.update_weights((name, tensors[name]) for name in names[:5])
        assert bits(rollout(llm)) not in expected
        llm.update_weights({name: tensors[name] for name in names[5:]})
        assert bits(rollout(llm)) == expected[1]


def test_a_bad_update_names_its_cause_and_changes_nothing(two_models, expected, tmp_path):
    truncated = shutil.copytree(two_models[1], tmp_path / "truncated")
    with (truncated / "model.safetensors").open("r+b") as file:
        file.truncate(100_000)
    bad = {
        "not a folder": tmp_path / "missing",
        "cannot read": truncated,
        "has rms_norm_eps 0.1": edited(two_models[1], tmp_path / "other", rms_norm_eps=0.1),
        "no tensor named 'nope'": {"nope": torch.zeros(1)},
        "must be \\(96,\\)": {"model.norm.weight": torch.zeros(3)},
        "no tensors": {},
    }
    with make_llm(two_models[0]) as llm:
        for cause, weights in bad.items():
            with pytest.raises(ValueError, match=cause):
                llm.update_weights(weights)
        assert bits(rollout(llm)) == expected[0]


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_model_wakes_as_it_was_though_the_trainer_deleted_its_folder(
    two_models, expected, tmp_path, level
):
    with make_llm(two_models[0]) as llm:
        rollout(llm)
        llm.sleep(level)
        with pytest.raises(RuntimeError, match="asleep"):
            rollout(llm)
        llm.wake_up()
        assert bits(rollout(llm)) == expected[0]
        llm.update_weights(shutil.copytree(two_models[1], tmp_path / "step"))
        shutil.rmtree(tmp_path / "step")
        llm.sleep(level)
        llm.wake_up()
        assert bits(rollout(llm)) == expected[1]


def test_an_update_reaches_recurrent_layers_and_quantises_as_a_start_does(tmp_path):
    first, second = (save_tiny_model(tmp_path / f"{seed}", seed=seed, **HYBRID) for seed in (1, 2))
    with make_llm(first, quantization="q8_0") as llm:
        rollout(llm)
        llm.update_weights(second)
        assert bits(rollout(llm)) == fresh(second, quantization="q8_0")


def test_a_model_that_runs_through_transformers_is_updated_too(two_models):
    settings = {"model_impl": "transformers"}
    tensors = load_file(Path(two_models[0], "model.safetensors"))
    with make_llm(two_models[0], **settings) as llm:
        first = bits(rollout(llm))
        llm.update_weights(two_models[1])
        assert first != bits(rollout(llm)) == fresh(two_models[1], **settings)
        with pytest.raises(ValueError, match="not a folder"):
            llm.update_weights(Path(two_models[1], "missing"))
        llm.update_weights(tensors)
        assert bits(rollout(llm)) == first


def test_a_gguf_model_takes_a_file_of_the_same_types_and_nothing_else(two_models, tmp_path):
    plain = sample()
    doubled = {name: (2 * data, kind) for name, (data, kind) in plain.tensors.items()}
    first = plain.encoded("Q8_0").write(tmp_path / "first.gguf")
    (tmp_path / "step").mkdir()
    second = plain.changed(tensors=doubled).encoded("Q8_0").write(tmp_path / "step/m.gguf", 9)
    expected = fresh(second)
    bad = {
        "as Q4_0": plain.encoded("Q4_0").write(tmp_path / "smaller.gguf"),
        "must be one too": two_models[0],
        "takes no tensors": {"model.norm.weight": torch.zeros(3)},
    }
    with make_llm(first) as llm:
        before = bits(rollout(llm))
        llm.update_weights(tmp_path / "step")
        shutil.rmtree(tmp_path / "step")
        for cause, weights in bad.items():
            with pytest.raises(ValueError, match=cause):
                llm.update_weights(weights)
        llm.sleep(2)
        llm.wake_up()
        assert bits(rollout(llm)) == expected != before
        llm.update_weights(first)
        assert bits(rollout(llm)) == before


def test_adapters_tables_and_a_draft_model_follow_an_update(two_models, tmp_path):
    path = save_adapter(
        tmp_path, two_models[0], target_modules=["embed_tokens", "lm_head", "q_proj"]
    ).path

    def adapted(llm):
        options = {"lora_request": LoRARequest("tables", 1, path), "use_tqdm": False}
        return bits(llm.generate({"prompt_token_ids": PROMPT}, PARAMS, **options)[0])

    with make_llm(two_models[1], enable_lora=True) as llm:
        expected = adapted(llm)
    speculation = {"drafter": "model", "draft_model": two_models[0]}
    with make_llm(two_models[0], enable_lora=True, speculation=speculation) as llm:
        assert adapted(llm) != expected
        llm.update_weights(two_models[1])
        assert adapted(llm) == expected


def test_images_follow_an_update_which_must_have_the_vision_tower(tmp_path):
    family = vision_family("qwen3_vl")
    first = family.save(tmp_path / "first")
    second = shutil.copytree(first, tmp_path / "second")
    file = second / "model.safetensors"
    tensors = {name: 1.5 * tensor for name, tensor in load_file(file).items()}
    save_file(tensors, file)
    image = noise(1, (101, 37))
    prompt = {"prompt": family.text(image, "?"), "multi_modal_data": {"image": image}}

    def seen(llm):
        return bits(llm.generate(prompt, PARAMS, use_tqdm=False)[0])

    with make_llm(str(second)) as llm:
        expected = seen(llm)
    with make_llm(first) as llm:
        assert seen(llm) != expected
        llm.update_weights(second)
        assert seen(llm) == expected
        save_file({name: each for name, each in tensors.items() if "visual" not in name}, file)
        with pytest.raises(ValueError, match="no vision tower"):
            llm.update_weights(second)
        assert seen(llm) == expected
