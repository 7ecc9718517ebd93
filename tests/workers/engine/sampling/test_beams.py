from itertools import product

import pytest

from prefixserve.workers.common.protocol.requests import Beams
from prefixserve.workers.common.protocol.worker_info import Capacity
from support.engines import make_request, run
from support.fake_runner import SIZE, distribution, fake_engine, letters

PROMPT, EOS = [3, 1, 4, 1, 5], 0


def engine():
    return fake_engine(Capacity(99, 256, 64, 2000, 2))


def exhaustive(length, penalty, ends):
    """Every possible answer with its score, best first."""
    answers = {}
    for tokens in product(range(SIZE), repeat=length):
        tokens = next((tokens[:n] for n in range(1, length) if ends(tokens[:n])), tokens)
        total = sum(distribution(((*PROMPT, *tokens[:at]),))[t] for at, t in enumerate(tokens))
        answers[tokens] = total / len(tokens) ** penalty
    return sorted(answers.items(), key=lambda item: -item[1])


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("strings", [(), ("cd", "e")])
def test_a_beam_as_wide_as_all_answers_equals_exhaustive_search(penalty, strings):
    beams = Beams(SIZE**3, penalty, "never")
    request = make_request(PROMPT, 3, n=8, beams=beams, token_ids={EOS}, strings=strings)
    [output] = run(engine(), request)
    best = exhaustive(3, penalty, lambda t: t[-1] == EOS or any(s in letters(t) for s in strings))
    assert [tuple(delta.token_ids) for delta in output.deltas] == [tokens for tokens, _ in best[:8]]
    assert [delta.score for delta in output.deltas] == pytest.approx([s for _, s in best[:8]])


@pytest.mark.parametrize("last", range(SIZE))
def test_streaming_sends_only_what_the_best_answer_keeps(last):
    fields = {"beams": Beams(3, 1.5), "strings": ("bcd",), "logprobs": 2}
    streaming = engine()
    streaming.add(streaming.prepare(make_request([*PROMPT, last], 24, **fields)))
    deltas = []
    while not streaming.idle:
        deltas += [delta for output in streaming.step() for delta in output.deltas]
    [whole] = run(engine(), make_request([*PROMPT, last], 24, n=2, **fields))
    assert len(deltas) > 1
    for delta in deltas[1:]:
        deltas[0].extend(delta)
    assert deltas[0] == whole.deltas[0]
    total = sum(entry.logprob for entry in deltas[0].logprobs)
    assert deltas[0].score == pytest.approx(total / len(deltas[0].token_ids) ** 1.5)


def test_min_tokens_keeps_a_beam_from_ending():
    request = make_request(PROMPT, 9, n=4, beams=Beams(4, 0.0), token_ids={0, 1}, min_tokens=4)
    assert min(len(delta.token_ids) for delta in run(engine(), request)[0].deltas) == 5
