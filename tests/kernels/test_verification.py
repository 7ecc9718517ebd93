"""How a row's drafts are judged under each strategy, on every back end."""

import math

import pytest
import torch

from prefixserve.kernels.sampling import Mode, Strategy
from support.sampling import Row, verify


def choosing(*choices):
    """Logits for each position: a token, or a tuple of tokens that it prefers in that order."""
    logits = torch.zeros(len(choices), 10)
    for logits_row, choice in zip(logits, choices, strict=True):
        for rank, token in enumerate(choice if isinstance(choice, tuple) else [choice]):
            logits_row[token] = 90 - 30 * rank
    return logits


def emitted_tokens(sampler, drafts, strategy=Strategy.TARGET_MATCH, **rule):
    """The target's own tokens are 1, 2, 3, 4."""
    return verify(sampler, [Row(choosing(1, 2, 3, 4), drafts, **rule)], strategy)[0]


@pytest.mark.parametrize("strategy", [Strategy.TARGET_MATCH, Strategy.GREEDY, Strategy.NUCLEUS])
@pytest.mark.parametrize(
    ("drafts", "rule", "expected"),
    [
        pytest.param([1, 2, 3], {}, [1, 2, 3, 4], id="all accepted and a bonus"),
        pytest.param([1, 9, 3], {}, [1, 2], id="correction at the first rejection"),
        pytest.param([9, 2, 3], {}, [1], id="nothing after a rejection"),
        pytest.param([1, 2, 3], {"stops": [7, 2]}, [1, 2], id="an accepted stop"),
        pytest.param([1, 9, 3], {"stops": [2]}, [1, 2], id="a correction that stops"),
        pytest.param([1, 2, 3], {"stops": [4]}, [1, 2, 3, 4], id="a bonus that stops"),
        pytest.param([1, 9, 3], {"stops": [9]}, [1, 2], id="a rejected stop"),
        pytest.param([1, 2, 3], {"max_length": 12}, [1, 2], id="length"),
        pytest.param([1, 2, 3], {"max_length": 14}, [1, 2, 3, 4], id="length at bonus"),
        pytest.param(
            [1, 2, 3], {"max_length": 12, "stops": [3]}, [1, 2], id="length before a stop"
        ),
        pytest.param(
            [1, 2, 3], {"max_length": 12, "stops": [2]}, [1, 2], id="a stop at the length"
        ),
        pytest.param([1, 2, 3], {"mode": Mode.REFUSE}, [1], id="the row refuses"),
        pytest.param(
            [1, 2, 3], {"allowed": [None, [5], None, None]}, [1, 5], id="a mask for each row"
        ),
        pytest.param([1, 2, 3], {"allowed": [[1], [], None, None]}, [1], id="a dead end"),
        pytest.param([1, 2, 3], {"stops": [2], "min_length": 12}, [1, 0], id="a stop too early"),
        pytest.param(
            [1, 2, 3], {"stops": [3], "min_length": 12}, [1, 2, 3], id="a stop just in time"
        ),
    ],
)
def test_a_hand_worked_row(sampler, strategy, drafts, rule, expected):
    assert emitted_tokens(sampler, drafts, strategy, **rule) == expected


def test_ragged_rows_end_as_they_do_alone(sampler):
    rows = [
        Row(choosing(5)),
        Row([]),  # an unfinished prefill
        Row(choosing(1, 2, 3), [1, 2], stops=[2]),
        Row(choosing(1, 2), [1], mode=Mode.REFUSE),
        Row(choosing(1, 2, 3), [1, 2]),
        Row([]),
    ]
    expected = [[5], [], [1, 2], [1], [1, 2, 3], []]
    assert verify(sampler, rows) == expected


def test_a_batch_of_unfinished_prefills_emits_nothing(sampler):
    assert verify(sampler, [Row([]), Row([])]) == [[]] * 2


def test_a_long_run_of_drafts_is_accepted_whole(sampler):
    tokens = [i * 7 % 10 for i in range(65)]
    assert verify(sampler, [Row(choosing(*tokens), tokens[:-1])]) == [tokens]


def test_penalties_count_the_drafts_before_each_logits_row(sampler):
    row = Row([[3.5, 1, 0]] * 5, [0] * 4, history=[2], prompt_length=1, position=1, frequency=1)
    assert verify(sampler, [row]) == [[0, 0, 0, 1]]


def test_drafts_never_change_the_tokens_under_target_match(sampler):
    logits, rule = torch.randn(8, 50), {"temperature": 0.9, "top_p": 0.8, "key": -12345}
    alone = [Row([logits_row], position=10 + at, **rule) for at, logits_row in enumerate(logits)]
    tokens = [token for [token] in verify(sampler, alone)]
    spoiled = [*tokens[:4], (tokens[4] + 1) % 50, *tokens[5:-1]]
    rows = [Row(logits, tokens[:-1], **rule), Row(logits, spoiled, **rule)]
    assert verify(sampler, rows) == [tokens, tokens[:5]]


def test_greedy_ignores_the_temperature(sampler):
    rows = [Row([[0, 0.1, 0]], temperature=5, key=key) for key in range(20)]
    assert verify(sampler, rows, Strategy.GREEDY) == [[1]] * 20


def test_nucleus_replaces_a_draft_outside_the_set_by_a_member(sampler):
    logits = [[math.log(p) for p in (0.5, 0.4, 0.1)]] * 2
    rows = [Row(logits, [2], temperature=1, top_p=0.8, key=key) for key in range(30)]
    assert {tuple(tokens) for tokens in verify(sampler, rows, Strategy.NUCLEUS)} == {(0,), (1,)}


@pytest.mark.parametrize("rule", [{}, {"temperature": 1, "top_p": 0.5}])
@pytest.mark.parametrize(
    ("drafts", "window", "expected"),
    [
        pytest.param([7, 2, 3], 2, [7, 2, 3, 4], id="backed"),
        pytest.param([7, 2, 9], 1, [7, 2, 3], id="only the window counts"),
        pytest.param([7, 2, 9], 2, [1], id="not backed to the end"),
        pytest.param([7, 6, 3], 1, [1], id="backed by a runner-up"),
        pytest.param([7, 2, 3], 3, [1], id="too few drafts follow"),
        pytest.param([8, 2, 3], 1, [1], id="a third choice"),
        pytest.param([7, 2, 3], 0, [1], id="no window"),
    ],
)
def test_a_window_admits_a_runner_up_that_later_drafts_back(
    sampler, rule, drafts, window, expected
):
    row = Row(choosing((1, 7, 8), (2, 6), 3, 4), drafts, **rule)
    assert verify(sampler, [row], Strategy.NUCLEUS, window) == [expected]


def test_a_window_admits_neither_a_masked_runner_up_nor_any_in_a_refusing_row(sampler):
    logits = choosing((1, 0), 2, 3)
    rows = [Row(logits, [0, 2], allowed=[[1], None, None]), Row(logits, [0, 2], mode=Mode.REFUSE)]
    assert verify(sampler, rows, Strategy.NUCLEUS, 1) == [[1]] * 2


def test_reject_all_emits_only_the_first_winner(sampler):
    assert emitted_tokens(sampler, [1, 2, 3], Strategy.REJECT_ALL) == [1]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        pytest.param({"stops": [8, 4]}, [9, 8, 7, 4], id="passes stops"),
        pytest.param({"max_length": 12}, [9, 8], id="ends at the length"),
        pytest.param({"mode": Mode.REFUSE}, [1], id="yields to a refusal"),
    ],
)
def test_accept_all(sampler, rule, expected):
    assert emitted_tokens(sampler, [9, 8, 7], Strategy.ACCEPT_ALL, **rule) == expected
