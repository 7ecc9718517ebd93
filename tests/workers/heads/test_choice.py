"""Which head a model gets, when it is run, and what is refused."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from prefixserve.configs.engine import EngineSettings
from prefixserve.configs.vllm.options import OPTIONS
from prefixserve.workers.building.assembly import describe_models
from prefixserve.workers.engine.drafting.drafter import DraftKind
from prefixserve.workers.engine.drafting.head_costs import HeadCosts, HeadRecord
from prefixserve.workers.models.checkpoint import ModelError
from support.checkpoints import edited, random_model, save_model, tiny_config
from support.configs import DEEPSEEK
from support.drafting import drafting_engine, record_drafts
from support.engines import make_request, run
from support.fake_runner import FixedCosts
from support.gguf_files import quick_engine
from support.heads import DFlash, Eagle3, Mtp


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("heads")
    target, shipping = random_model(tiny_config()), random_model(tiny_config(**DEEPSEEK))
    return {
        "plain": save_model(root / "plain", target),
        "shipping": Mtp(shipping).add_to(save_model(root / "shipping", shipping)),
        "eagle3": Eagle3(target, outputs=250).save(root / "eagle3"),
        "dflash": DFlash(target).save(root / "dflash"),
    }


def head_of(model, speculation, **settings):
    [(_, described), *_] = describe_models(
        EngineSettings(model=model, speculation=speculation, **settings)
    )
    return described.head and described.head.head.kind


def with_tensors(source, folder, **changes):
    """A copy of a checkpoint. `None` takes a tensor out."""
    file = Path(shutil.copytree(source, folder / "copy"), "model.safetensors")
    tensors = load_file(file) | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, file)
    return str(file.parent)


def test_auto_takes_the_draft_model_or_else_the_models_own_head(folders):
    assert head_of(folders["shipping"], {}) == "mtp"
    assert head_of(folders["shipping"], {"drafter": "suffix"}) is None
    assert head_of(folders["shipping"], {"draft_model": folders["plain"]}) is None
    assert head_of(folders["plain"], {}) is None
    for kind in ("eagle3", "dflash"):
        assert head_of(folders["plain"], {"draft_model": folders[kind]}) == kind


def test_a_broken_head_stops_a_start_only_if_it_was_asked_for(folders, tmp_path):
    model = with_tensors(folders["shipping"], tmp_path, **{"model.layers.2.eh_proj.weight": None})
    engine = quick_engine(model)
    assert not engine.speculator.has_head and run(engine, make_request([5]))[0].error is None
    with pytest.raises(ModelError, match=r"lacks the tensor model\.layers\.2\.eh_proj"):
        quick_engine(model, speculation={"drafter": "mtp"})


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("eagle3", {"layer": {"vocab_size": 999}}, "vocabulary of 999, and the model has 320"),
        ("eagle3", {"layer": {"hidden_size": 64}}, "hidden size of 64, and the model has 96"),
        ("eagle3", {"layer": {"model_type": "gpt2"}}, "layers of the type 'gpt2'"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 7]}, r"layers \[1, 7\], .* has 2"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": "all"}, "reads the layers 'all'"),
        ("eagle3", {"speculators_model_type": "peagle"}, "a head of the kind 'peagle'"),
        ("eagle3", {"fc_norm": True}, r"lacks the tensor fc_norm\.0"),
        ("dflash", {"mask_token_id": 320}, "mask_token_id 320; .* from 0 to 319"),
        ("dflash", {"block_size": None}, "block_size None"),
        ("dflash", {"draft_vocab_size": 100}, "no tensor d2t"),
        ("dflash", {"conv_kernel_size": 2}, "conv_kernel_size 2"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(folders, tmp_path, kind, changes, message):
    stored = json.loads(Path(folders[kind], "config.json").read_text())["transformer_layer_config"]
    changes = dict(changes)
    changes["transformer_layer_config"] = stored | changes.pop("layer", {})
    head = edited(folders[kind], tmp_path, **changes)
    with pytest.raises(ModelError, match=message) as refusal:
        head_of(folders["plain"], {"draft_model": head})
    assert head in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mask_hidden": torch.ones(96)}, "has the tensor mask_hidden"),
        ({"d2t": torch.full((250,), 99)}, "different id below 320"),
        ({"lm_head.weight": torch.ones(200, 96)}, "lm_head.* shape"),
    ],
)
def test_a_head_with_wrong_tensors_is_refused(folders, tmp_path, changes, message):
    head = with_tensors(folders["eagle3"], tmp_path, **changes)
    with pytest.raises(ModelError, match=message):
        quick_engine(folders["plain"], speculation={"draft_model": head})


@pytest.mark.parametrize(
    ("drafter", "draft", "settings", "message"),
    [
        ("mtp", None, {}, "has no MTP layer"),
        ("eagle3", "plain", {}, "is no head"),
        ("eagle3", "dflash", {}, "needs 'dflash'"),
        ("model", "eagle3", {}, "is a head of the kind 'eagle3'"),
        ("auto", "eagle3", {"model_impl": "transformers"}, "runs through transformers"),
    ],
)
def test_settings_that_cannot_run_a_head_are_refused(folders, drafter, draft, settings, message):
    speculation = {"drafter": drafter, "draft_model": folders.get(draft)}
    with pytest.raises(ModelError, match=message):
        head_of(folders["plain"], speculation, **settings)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"method": "qwen3_next_mtp"}, {"drafter": "mtp"}),
        ({"method": "dspark", "model": "d"}, {"drafter": "dflash", "draft_model": "d"}),
        (
            {"model": "e", "num_speculative_tokens": 3},
            {"drafter": "auto", "draft_model": "e", "max_drafts": 3},
        ),
    ],
)
def test_vllms_speculative_config_names_the_heads(given, expected):
    assert OPTIONS["speculative_config"].keys(given) == {"speculation": expected}


@pytest.mark.parametrize("overlaps", [False, True], ids=["in turn", "overlapped"])
def test_a_head_is_run_only_while_it_pays(folders, overlaps):
    """A pass costs a fifth of a step. A random head is right only under much noise."""
    engine = drafting_engine(folders["plain"], head=folders["eagle3"], overlaps=overlaps)
    costs = HeadCosts(FixedCosts(0.2), FixedCosts(0.2))
    engine.speculator.use_head(engine.runner, HeadRecord(engine.runner.head.limits, costs))
    record = record_drafts(engine.runner)
    run(engine, make_request([5], 40))
    record.clear()
    run(engine, make_request([6], 200))
    assert 1 <= len(record) <= 4  # it is still tried now and then

    steps = engine.stats.steps
    run(engine, make_request([7], 200, 20.0))
    assert engine.stats.steps - steps < 110


def test_a_head_that_adds_nothing_to_the_lookups_is_not_run(folders):
    """The head is mostly right. The lookups always are, but start out as unlikely."""
    engine = drafting_engine(folders["plain"], head=folders["eagle3"], max_drafts=1, overlaps=False)
    [output] = run(engine, make_request([7], 200, 20.0, seed=1))
    text = [7, *output.deltas[0].token_ids]

    def look_up(proposals, token_s):
        for proposal in proposals:
            proposal.add(text[len(proposal.sequence.tokens)], DraftKind("known", 0.2))

    costs = HeadCosts(FixedCosts(0.05), FixedCosts(0.05))
    engine.speculator.use_head(engine.runner, HeadRecord(engine.runner.head.limits, costs))
    engine.speculator._drafters.append(Mock(propose=look_up))
    record, steps = record_drafts(engine.runner), engine.stats.steps
    [again] = run(engine, make_request([7], 200, 20.0, seed=1))
    assert again.deltas[0].token_ids == text[1:] and engine.stats.steps - steps < 110
    assert record and max(each.length for each in record) < 50
