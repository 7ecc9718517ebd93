"""A head that is split across ranks, or lives in a last stage, drafts as it does on one rank."""

from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from prefixserve.workers.parallel.group import Leader
from support.checkpoints import random_model, save_model, tiny_config
from support.configs import SMALL_GEMMA4
from support.drafting import free_heads, record_drafts
from support.engines import make_request, run
from support.gguf_families import family_model
from support.heads import Assistant, DFlash, Eagle3, Mtp, save_head
from support.ranks import ForkingLauncher, assert_equals_one_rank, engine_on

LATENT = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
HEADS = {
    "eagle3": lambda: Eagle3(random_model(tiny_config()), outputs=251, own_input=True),
    "dspark": lambda: DFlash(random_model(tiny_config()), markov_rank=16),
    "assistant": lambda: Assistant(random_model(tiny_config(**SMALL_GEMMA4))),
    "mtp": lambda: Mtp(family_model("deepseek_v3", **LATENT)),
}


@pytest.mark.parametrize("kind", HEADS)
def test_two_ranks_draft_and_answer_as_one(kind, two, tmp_path):
    oracle = HEADS[kind]()
    model = save_model(tmp_path / "target", oracle.target)
    head = save_head(oracle, model, tmp_path / "head")

    def observe(engine):
        local = getattr(engine.runner, "local", engine.runner)
        record, answers = record_drafts(local), []
        engine.speculator._drafters.clear()
        for engine.runner.asynchronous in (False, True):
            request = make_request(range(5, 25), 10, 5.0, logprobs=2, grammar="start: /[^a]+/")
            answers.append(run(engine, request)[0].deltas)
        assert answers[0] == answers[1] and engine.stats.accepted_drafts
        return answers, torch.stack([row for each in record for row in each.logits]).tolist()

    with free_heads():
        assert_equals_one_rank(two, model, observe, speculation={"draft_model": head})


def drafts_and_answers(engine):
    """One stream's drafts with their confidences, and then the answers of a batch."""
    drafts, draft = [], engine.runner.draft
    engine.runner.draft = lambda rows: drafts.append(draft(rows)) or drafts[-1]
    engine.speculator._drafters.clear()
    alone = run(engine, make_request(range(5, 25), 10, 5.0, logprobs=2))
    assert engine.stats.accepted_drafts
    engine.runner.draft = draft
    batch = [make_request(range(5, 35), tokens, 5.0, logprobs=2, n=2) for tokens in (3, 7, 20)]
    return drafts, [output.deltas for output in alone + run(engine, *batch)]


@pytest.mark.parametrize("kind", HEADS)
def test_two_stages_of_two_ranks_draft_and_answer_as_one(kind, four, tmp_path):
    oracle = HEADS[kind]()
    model = save_model(tmp_path / "target", oracle.target)
    speculation = {"draft_model": save_head(oracle, model, tmp_path / "head")}
    with free_heads():
        assert_equals_one_rank(four, model, drafts_and_answers, stages=2, speculation=speculation)


def test_tapped_layers_pass_through_a_middle_stage(tmp_path):
    oracle = Eagle3(random_model(tiny_config(num_hidden_layers=4)), taps=(0, 2, 3))
    model = save_model(tmp_path / "target", oracle.target)
    speculation = {"draft_model": save_head(oracle, model, tmp_path / "head")}
    with free_heads(), closing(Leader(3, ForkingLauncher())) as leader:
        expected = drafts_and_answers(engine_on(None, model, speculation=speculation))
        engine = engine_on(leader, model, stages=3, speculation=speculation)
        engine.runner.asynchronous = True  # as on GPUs
        assert drafts_and_answers(engine) == expected


def test_all_stages_go_without_an_own_head_that_the_last_cannot_load(two, tmp_path):
    oracle = HEADS["mtp"]()
    model = save_model(tmp_path, oracle.target)
    save_head(oracle, model, None)
    for file in tmp_path.glob("*.safetensors"):
        save_file({k: v for k, v in load_file(file).items() if "eh_proj" not in k}, file)
    assert not assert_equals_one_rank(two, model, stages=2).speculator.has_head
