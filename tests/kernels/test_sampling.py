"""The rules of kernels/sampling.py that shape one logits row, on every back end."""

import math
from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
import transformers

from prefixserve.kernels.sampling import Strategy
from support.sampling import Row, logprobs, random_row, verify

INF, NAN = math.inf, math.nan


def winner(sampler, logits, **rule):
    [[token]] = verify(sampler, [Row([logits], **rule)])
    return token


def kept(sampler, logits, among=None, temperature=1.0, **rule):
    """`nucleus` accepts exactly the drafts that the filters keep, which makes them visible."""
    among = range(len(logits)) if among is None else among
    rows = [Row([logits, logits], [token], temperature=temperature, **rule) for token in among]
    emitted = verify(sampler, rows, Strategy.NUCLEUS)
    return [token for token, tokens in zip(among, emitted, strict=True) if len(tokens) == 2]


def logs(*probabilities):
    return [math.log(p) for p in probabilities]


def assert_frequencies(tokens, probabilities):
    """Pearson's statistic stays below its mean plus five standard deviations."""
    counts = Counter(tokens)
    expected = {token: p * len(tokens) for token, p in enumerate(probabilities) if p > 0}
    assert set(counts) <= set(expected)
    statistic = sum((counts[token] - mean) ** 2 / mean for token, mean in expected.items())
    freedom = len(expected) - 1
    assert statistic < freedom + 5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize(
    ("logits", "rule", "expected"),
    [
        pytest.param([1, 3, 2], {}, 1, id="best score"),
        pytest.param([1, 3, 3, 3], {}, 1, id="lowest id of a tie"),
        pytest.param([-0.0, 0.0], {}, 0, id="the two zeros tie"),
        pytest.param([NAN, -5, NAN], {}, 1, id="nan never wins"),
        pytest.param([0, 2e30, INF], {}, 1, id="huge scores tie at the cap"),
        pytest.param([0, INF], {"temperature": 1}, 1, id="infinity under sampling"),
        pytest.param([1, 3, 2], {"temperature": 1e-30}, 1, id="tiny temperature"),
        pytest.param([4, 2.1], {"history": [0], "repetition": 2}, 1, id="repetition divides"),
        pytest.param([-1, -1.9], {"history": [0], "repetition": 2}, 1, id="repetition multiplies"),
        pytest.param([4, 1.9], {"history": [0, 0], "repetition": 2}, 0, id="repetition once"),
        pytest.param([4, 2.6], {"history": [0] * 3, "frequency": 0.5}, 1, id="frequency counts"),
        pytest.param([4, 2.4], {"history": [0] * 3, "frequency": 0.5}, 0, id="frequency exact"),
        pytest.param([4, 3.1], {"history": [0, 0], "presence": 1}, 1, id="presence"),
        pytest.param([4, 2.9], {"history": [0, 0], "presence": 1}, 0, id="presence once"),
        pytest.param(
            [4, 3.9],
            {"history": [0, 0], "prompt_length": 2, "frequency": 1, "presence": 1},
            0,
            id="frequency and presence spare the prompt",
        ),
        pytest.param(
            [4, 2.1],
            {"history": [0], "prompt_length": 1, "repetition": 2},
            1,
            id="repetition covers the prompt",
        ),
        pytest.param([4, 1, 0], {"bias": {2: 4.5, 0: 0.25}}, 2, id="bias"),
        pytest.param(
            [4, 3.5], {"history": [0], "repetition": 2, "bias": {0: 2}}, 0, id="bias after penalty"
        ),
        pytest.param([4, 1, 2], {"allowed": [[1, 2]], "bias": {0: 100}}, 2, id="mask beats bias"),
        pytest.param([0] * 70, {"allowed": [[63, 69]]}, 63, id="mask's sign bit"),
        pytest.param([4, 1], {"stops": [0], "min_length": 11}, 1, id="stop banned below minimum"),
        pytest.param([4, 1], {"stops": [0], "min_length": 10}, 0, id="stop allowed at minimum"),
    ],
)
def test_the_winner_of_a_hand_worked_logits_row(sampler, logits, rule, expected):
    assert winner(sampler, logits, **rule) == expected


@pytest.mark.parametrize(
    ("logits", "rule", "expected"),
    [
        pytest.param([1, -INF, 2, NAN], {}, [0, 2], id="no filter"),
        pytest.param([1, 4, 2, 3], {"top_k": 2}, [1, 3], id="top-k"),
        pytest.param([3, 4, 2, 3], {"top_k": 2}, [0, 1, 3], id="top-k keeps a tie"),
        pytest.param([1, -INF, 2], {"top_k": 3}, [0, 2], id="top-k never revives"),
        pytest.param([1, 2], {"top_k": 2**31 - 1}, [0, 1], id="top-k above the vocabulary"),
        pytest.param(logs(0.1, 0.5, 0.3, 0.1), {"top_p": 0.79}, [1, 2], id="top-p"),
        pytest.param(logs(0.1, 0.5, 0.3, 0.1), {"top_p": 0.81}, [0, 1, 2, 3], id="top-p tie"),
        pytest.param(logs(0.2, 0.4, 0.4), {"top_p": 1e-20}, [1, 2], id="the best always stays"),
        pytest.param([0, 1], {"top_p": 0}, [1], id="top-p of zero"),
        pytest.param(
            logs(0.4, 0.3, 0.2, 0.1), {"top_k": 2, "top_p": 0.55}, [0], id="top-p after top-k"
        ),
        pytest.param(
            logs(0.6, 0.4), {"temperature": 0.5, "top_p": 0.65}, [0], id="top-p after temperature"
        ),
        pytest.param(logs(0.5, 0.3, 0.11, 0.09), {"min_p": 0.2}, [0, 1, 2], id="min-p"),
        pytest.param([2, 1, 2], {"min_p": 1}, [0, 2], id="min-p of one"),
        pytest.param(
            logs(0.5, 0.3, 0.1, 0.1), {"min_p": 0.3, "top_p": 0.6}, [0, 1], id="min-p after top-p"
        ),
        pytest.param([0, -500], {"top_k": 2}, [0, 1], id="a token whose mass underflows"),
    ],
)
def test_the_filters_keep_a_hand_worked_set(sampler, logits, rule, expected):
    assert kept(sampler, logits, **rule) == expected


@pytest.mark.parametrize("vocabulary", [45, 3001])
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(7, 1, 0), (0, 0.8, 0), (0, 1, 0.05), (30, 0.9, 0.02)]
)
def test_the_filters_cut_where_transformers_does(sampler, vocabulary, top_k, top_p, min_p):
    logits, history = 2 * torch.randn(1, vocabulary), torch.randint(vocabulary, (1, 25))
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(1.3),
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(top_k or vocabulary),
        transformers.TopPLogitsWarper(float(top_p)),
        transformers.MinPLogitsWarper(float(min_p)),
    ]
    scores = processors[0](history, logits.clone())[0]
    size = int(transformers.LogitsProcessorList(processors)(history, logits).isfinite().sum())
    edge = scores.argsort(descending=True)[max(0, size - 2) : size + 2].tolist()

    rule = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "history": history[0].tolist()}
    assert kept(sampler, logits[0], edge, 0.8, repetition=1.3, **rule) == edge[:-2]


@pytest.mark.parametrize("logits", [[-INF] * 3, [NAN] * 3])
@pytest.mark.parametrize("rule", [{}, {"temperature": 1, "top_k": 2, "top_p": 0.5}])
def test_a_logits_row_with_no_possible_token_emits_nothing(sampler, logits, rule):
    rows = [
        Row([logits], **rule),
        Row([[1, 2, 3]], allowed=[[]], **rule),
        Row([[0, 99, 0]], **rule),
    ]
    assert verify(sampler, rows) == [[]] * 2 + [[1]]


@pytest.mark.parametrize("rule", [{}, {"temperature": 1, "top_k": 3, "top_p": 0.9}])
def test_the_best_token_is_found_wherever_it_lies(sampler, rule):
    peaks = [*range(0, 2100, 61), 2100]
    logits = torch.randn(len(peaks), 2101)
    logits[range(len(peaks)), peaks] = 40
    emitted = verify(sampler, [Row([logits_row], **rule) for logits_row in logits])
    assert emitted == [[peak] for peak in peaks]


def test_noise_is_the_documented_function_of_key_position_and_token(sampler):
    def mix32(h):
        h = (h ^ h >> 16) * 0x85EBCA6B % 2**32
        h = (h ^ h >> 13) * 0xC2B2AE35 % 2**32
        return h ^ h >> 16

    # SplitMix64's published first outputs from the state 0, which are k at positions 1 to 3.
    outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    for position, k in enumerate(outputs, 1):
        hashes = [mix32((mix32(token ^ k % 2**32) + (k >> 32)) % 2**32) for token in range(999)]
        # The noise falls as the hash rises, so among equal scores the least hash wins.
        expected = hashes.index(min(hashes))
        assert winner(sampler, [0] * 999, temperature=1, position=position) == expected


@pytest.mark.parametrize(
    ("rule", "weights"),
    [
        ({"temperature": 1}, [8, 1, 4, 2, 5]),
        ({"temperature": 0.5, "top_k": 4, "top_p": 0.9}, [64, 0, 16, 0, 25]),
    ],
)
def test_frequencies_match_the_distribution(sampler, rule, weights):
    logits = torch.tensor(logs(8, 1, 4, 2, 5))
    rows = [Row([logits], key=i // 30, position=i % 30, **rule) for i in range(900)]
    tokens = [token for [token] in verify(sampler, rows)]
    assert_frequencies(tokens, [weight / sum(weights) for weight in weights])


def test_frequencies_match_the_target_under_a_poor_drafter(sampler):
    first, second = [0.5, 0.3, 0.2], [0.1, 0.2, 0.7]
    logits = torch.tensor([logs(*first), logs(*second), logs(*first)])
    rows = [Row(logits, [1, 0], key=key, temperature=1) for key in range(900)]
    runs = verify(sampler, rows)
    assert_frequencies([run[0] for run in runs], first)
    assert_frequencies([run[1] for run in runs if run[0] == 1], second)


@pytest.mark.parametrize("strategy", Strategy, ids=lambda strategy: strategy.name)
@pytest.mark.parametrize("vocabulary", [1, 33, 1531])
def test_random_rows_match_the_reference(fast_sampler, reference, strategy, vocabulary):
    rng = np.random.default_rng([strategy, vocabulary])
    rows = [random_row(rng, vocabulary) for _ in range(30)]
    window = int(strategy == Strategy.NUCLEUS)
    assert verify(fast_sampler, rows, strategy, window) == verify(reference, rows, strategy, window)


@pytest.mark.parametrize(("vocabulary", "count"), [(49_153, 10), (262_144, 4)])
def test_large_vocabularies_match_the_reference(fast_sampler, reference, vocabulary, count):
    rng = np.random.default_rng(vocabulary)
    rows = [random_row(rng, vocabulary) for _ in range(count)]
    flat = torch.randn(vocabulary) / 4
    rows += [Row([flat], temperature=1, top_p=0.3), Row([flat], temperature=1, top_k=5000)]
    assert verify(fast_sampler, rows) == verify(reference, rows)


@pytest.mark.parametrize("spread", [0.5, 4])
def test_long_rows_without_top_k_match_the_reference(fast_sampler, reference, spread):
    """CUDA cuts such rows into slices. A low top-p takes more races than they settle."""
    logits = spread * torch.randn(4, 6200, generator=torch.Generator().manual_seed(0))
    logits[1] = logits[1].round()
    logits[2, :2100] = -INF
    logits[3, -1] = 5 * spread
    rules = [{"top_p": top_p} for top_p in (1, 0.9, 0.5, 0.3, 0.02)] + [{"min_p": 0.2}]
    rows = [
        Row([row], temperature=0.8, key=key, **rule)
        for key, (row, rule) in enumerate(product(logits, rules))
    ]
    assert verify(fast_sampler, rows) == verify(reference, rows)


def test_logprobs_of_a_hand_worked_row(sampler):
    logits = torch.tensor([[*logs(2, 5, 1, 2), NAN]])
    [(chosen, tokens, values)] = logprobs(sampler, logits, [2], [5])
    assert chosen == pytest.approx(math.log(0.1))
    assert tokens == [1, 0, 3, 2, 4]
    assert values == pytest.approx([*logs(0.5, 0.2, 0.2, 0.1), -INF])


def test_logprobs_of_a_row_with_no_possible_token_are_not_nan(sampler):
    logits = torch.tensor([[-INF, NAN, -INF]])
    assert logprobs(sampler, logits, [1], [2]) == [(-INF, [0, 1], [-INF, -INF])]


@pytest.mark.parametrize("vocabulary", [37, 2500, 49_153])
def test_logprobs_match_a_sorted_log_softmax(sampler, vocabulary):
    logits = 4 * torch.randn(7, vocabulary)
    logits[1], logits[2], logits[3, -1] = logits[1].round(), 0.5, 30
    tokens, counts = [3, 0, vocabulary - 1, 5, -1, 2, 9], [20, 33, 4, 0, 3, -1, min(vocabulary, 70)]
    results = logprobs(sampler, logits, tokens, counts)
    for row, (chosen, best, values) in zip([0, 1, 2, 3, 6], results, strict=True):
        expected = logits[row].double().log_softmax(0)
        assert best == logits[row].argsort(descending=True, stable=True)[: counts[row]].tolist()
        assert [chosen, *values] == pytest.approx(expected[[tokens[row], *best]].tolist(), abs=1e-4)


def test_an_empty_batch_is_fine(sampler):
    assert verify(sampler, []) == []
    assert logprobs(sampler, torch.empty(0, 8), [], []) == []
