"""Neither earlier requests nor rejected drafts change what a grammar allows."""

import random
from functools import partial

import pytest
from llguidance import LLParserLimits

from prefixserve.workers.common.protocol.errors import InvalidRequest
from prefixserve.workers.common.protocol.requests import Progress
from prefixserve.workers.engine.sampling import grammar
from support.checkpoints import VOCABULARY, tiny_tokenizer
from support.engines import make_engine, make_request, run

GROWING = "start: /(.*a.{200})+/"  # nearly every text leads its lexer to new states
encode = tiny_tokenizer().encode


@pytest.fixture(scope="module")
def engine(tiny_model):
    return make_engine(tiny_model, speculation={"drafter": "ngram"})


def limit(monkeypatch, **limits):
    monkeypatch.setattr(grammar, "LLParserLimits", partial(LLParserLimits, **limits))


def letters(rng, count):
    return [encode(letter)[0] for letter in rng.choices("ab", k=count)]


def test_a_request_passes_however_many_had_its_regex_before(engine, monkeypatch):
    limit(monkeypatch, max_lexer_states=1000)
    bias = dict.fromkeys(encode("a") + encode("b"), 20.0)
    request = partial(make_request, [5], 30, 1.0, grammar=GROWING, logit_bias=bias)
    outputs = [run(engine, request(seed=seed % 20))[0] for seed in range(21)]
    assert [output.error for output in outputs] == [None] * 21
    assert outputs[0].deltas == outputs[20].deltas


def test_drafts_that_use_up_the_lexers_states_change_no_mask(engine, monkeypatch):
    limit(monkeypatch, max_lexer_states=700)
    rng, plain, drafted = random.Random(0), *map(engine.compile_grammar, [GROWING] * 2)
    for token in letters(rng, 40):
        drafts = letters(rng, 8) if drafted.takes_drafts else []
        assert drafted.masks(drafts).startswith(plain.masks(()))
        assert drafted.add(token) == plain.add(token)
    assert not drafted.takes_drafts


def test_an_answer_that_uses_up_the_lexers_states_by_itself_fails(engine, monkeypatch):
    limit(monkeypatch, max_lexer_states=100)
    rules = engine.compile_grammar(GROWING)
    with pytest.raises(InvalidRequest, match="too many states"):
        for token in letters(random.Random(0), 200):
            rules.masks([token] if rules.takes_drafts else [])
            rules.add(token)


@pytest.mark.parametrize(
    ("source", "rejected", "taken"),
    [
        ('start: "1" T "h" | "2" T "e"\nT: /t+/', "1t", "2t"),  # the lexer's state is the same
        ('start: text "!"\ntext[stop="."]: /[a-z]*/', "ab", "c"),  # it cannot be rolled back
    ],
)
def test_a_rejected_draft_leaves_no_trace(engine, source, rejected, taken):
    plain, drafted = map(engine.compile_grammar, [source] * 2)
    drafted.masks(encode(rejected))
    for token in encode(taken):
        plain.add(token)
        drafted.add(token)
    assert drafted.masks(()) == plain.masks(())


def test_a_drafts_empty_mask_matters_only_if_the_draft_is_accepted(engine, monkeypatch):
    request = partial(make_request, [5], 8, grammar="start: /[a-z]{99}/")
    [expected] = run(engine, request())
    tokens, row_bytes = expected.deltas[0].token_ids, VOCABULARY // 8
    wrong = next(token for token in encode("x") + encode("y") if token not in tokens)
    empty = lambda self, matcher, drafts: bytes(row_bytes * len(drafts))  # noqa: E731
    monkeypatch.setattr(grammar.GrammarMatcher, "_draft_masks", empty)
    monkeypatch.setattr(engine.speculator, "draft", partial(draft_everywhere, wrong))
    assert run(engine, request())[0].deltas == expected.deltas


def draft_everywhere(token, scheduler, plan, _):
    rows = [each for each in scheduler.decoding.sequences if len(each.tokens) < 6]
    return {each: [token] * scheduler.reserve_drafts(plan, each, 1) for each in rows}


def test_a_long_answer_resumes_on_another_worker(engine, monkeypatch):
    limit(monkeypatch, step_lexer_fuel=20_000)
    done = Progress(tuple(letters(random.Random(0), 190)))
    [output] = run(engine, make_request([5], 192, grammar=GROWING, resume=(done,)))
    assert output.error is None
