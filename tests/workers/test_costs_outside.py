"""What a request can cost a worker outside the model."""

from dataclasses import replace
from functools import partial
from itertools import count

import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from prefixserve.workers.common.protocol.requests import Beams
from prefixserve.workers.engine.sampling import grammar
from support.checkpoints import VOCABULARY, tiny_tokenizer
from support.engines import make_engine, make_request, run


@pytest.fixture(scope="module")
def engine(tiny_model):
    return make_engine(tiny_model, speculation={"drafter": "none"})


@pytest.mark.parametrize("least", [0, 3])
def test_beams_ask_for_their_width_plus_the_stop_tokens_and_find_what_all_tokens_give(
    engine, least
):
    stops = frozenset(range(0, VOCABULARY, 3))
    request = make_request([5, 6], 5, n=4, beams=Beams(4), token_ids=stops, min_tokens=least)
    state = engine.prepare(request)
    assert state.sampling_request(None, 0, []).params.logprobs == 4 + len(stops)
    found, oracle = run(engine, request, replace(request, id="all", logprobs=VOCABULARY))
    assert [(d.token_ids, d.score) for d in found.deltas] == [
        (d.token_ids, d.score) for d in oracle.deltas
    ]


def test_the_vocabulary_is_indexed_as_llguidance_would():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(1)
    ours = grammar.index_vocabulary(tokenizer, VOCABULARY, [1])
    theirs = from_tokenizer(tokenizer, max(VOCABULARY, len(tokenizer)), [1])
    tokenizer.backend_tokenizer.no_truncation()
    for source in ('start: "a fixed text"', 'start: %json {"type": "string"}'):
        first, second = (LLMatcher(each, source).compute_bitmask() for each in (ours, theirs))
        assert first == second
    assert ours.tokenize_str("a fixed text") == theirs.tokenize_str("a fixed text")


@pytest.mark.parametrize("drafter", ["none", "ngram"])
def test_slow_masks_end_their_request_whatever_its_n_and_no_other(tiny_model, monkeypatch, drafter):
    engine = make_engine(tiny_model, speculation={"drafter": drafter}, max_mask_ms=20)
    letters = partial(make_request, [5, 6] * 4, 40, grammar="start: /[a-z]{200}/")
    [expected] = run(engine, letters())
    clock = count(step=0.07)  # 50 ms too slow, so the 41st mask overdraws
    monkeypatch.setattr(grammar, "thread_time", partial(next, clock))
    brief = make_request([5, 6] * 4, 4, grammar="start: /[a-z]{200}/")
    slow, other = run(engine, letters(n=16), brief)
    assert "over this server's 20 ms for each token" in slow.error.message
    assert next(clock) < 4 * 0.07 * 60  # two readings for each mask, and two for each token
    assert other.deltas[0].token_ids == expected.deltas[0].token_ids[:4]


def test_masks_within_their_allowance_never_run_out(engine, monkeypatch):
    monkeypatch.setattr(grammar, "thread_time", partial(next, count(step=0.019)))
    [output] = run(engine, make_request([5], 40, n=8, grammar="start: /[a-z]{200}/"))
    assert [len(delta.token_ids) for delta in output.deltas] == [40] * 8
