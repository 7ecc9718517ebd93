"""The rules of `kernels/sampling.py`, written down as directly as possible."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..sampling import MAX_SCORE, Logprobs, Mode, Reason, SamplerOutput, SamplingMetadata, Strategy


def noise(key: int, position: int, vocabulary: int) -> Tensor:
    k = (key + position * 0x9E3779B97F4A7C15) % 2**64
    k = (k ^ k >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    k = (k ^ k >> 27) * 0x94D049BB133111EB % 2**64
    k ^= k >> 31
    tokens = np.arange(vocabulary, dtype=np.uint32)
    h = _mix32(_mix32(tokens ^ np.uint32(k % 2**32)) + np.uint32(k >> 32))
    v = ((torch.from_numpy(h.astype(np.float32)) + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-v))


def sample(
    logits: Tensor, draws: SamplingMetadata, strategy: Strategy, window: int, out: SamplerOutput
) -> None:
    out.tokens.fill_(-1)
    for row, (start, end) in enumerate(pairwise(draws.starts.tolist())):
        tokens: list[int] = []
        if start < end and draws.modes[row] != Mode.SKIP:
            scores = [_scores(logits[draw], draws, row, draw) for draw in range(start, end)]
            drafts = draws.drafts[start : end - 1].tolist()
            tokens, _ = _verify(scores, drafts, draws, row, strategy, window)
        out.tokens[start : start + len(tokens)] = torch.tensor(tokens, dtype=torch.int32)
        out.counts[row] = len(tokens)


def logprobs(logits: Tensor, tokens: Tensor, counts: Tensor, out: Logprobs) -> None:
    for row, (token, count) in enumerate(zip(tokens.tolist(), counts.tolist(), strict=True)):
        if token >= 0 and count >= 0:
            scores = _cleaned(logits[row])
            values = _cleaned(scores.log_softmax(0))
            best = _ranking(scores)[:count]
            out.chosen[row] = values[token]
            out.top_tokens[row, :count] = best
            out.top_values[row, :count] = values[best]


def _mix32(h: np.ndarray) -> np.ndarray:
    h = (h ^ h >> 16) * np.uint32(0x85EBCA6B)
    h = (h ^ h >> 13) * np.uint32(0xC2B2AE35)
    return h ^ h >> 16


def _cleaned(logits: Tensor) -> Tensor:
    return logits.clamp(max=MAX_SCORE).masked_fill(logits.isnan(), -math.inf)


def _ranking(scores: Tensor) -> Tensor:
    return scores.argsort(descending=True, stable=True)


def _of_row(values: Tensor, starts: Tensor, row: int) -> Tensor:
    return values[int(starts[row]) : int(starts[row + 1])]


def _scores(logits: Tensor, draws: SamplingMetadata, row: int, draw: int) -> Tensor:
    scores = _cleaned(logits)
    vocabulary = len(scores)
    accepted = draws.drafts[int(draws.starts[row]) : draw]
    history = _of_row(draws.history, draws.history_starts, row)
    if len(history):
        history = torch.cat([history, accepted])
        seen, repetition = scores[history], draws.repetition_penalties[row]
        scores[history] = torch.where(seen > 0, seen / repetition, seen * repetition)
        counts = history[int(draws.prompt_lengths[row]) :].bincount(minlength=vocabulary)
        scores -= counts * draws.frequency_penalties[row]
        scores -= (counts > 0) * draws.presence_penalties[row]
    biased = _of_row(draws.bias_tokens, draws.bias_starts, row)
    scores[biased] += _of_row(draws.biases, draws.bias_starts, row)
    if draws.mask_rows[draw] >= 0:
        tokens = torch.arange(vocabulary)
        words = draws.masks[int(draws.mask_rows[draw])][tokens // 32]
        scores[(words >> tokens % 32) & 1 == 0] = -math.inf
    if draws.positions[row] + len(accepted) < draws.min_lengths[row]:
        scores[_of_row(draws.stops, draws.stop_starts, row)] = -math.inf
    return scores.clamp(max=MAX_SCORE)


def _kept(scores: Tensor, z: Tensor, draws: SamplingMetadata, row: int) -> Tensor:
    order = _ranking(scores)
    higher = torch.searchsorted(-scores[order], -scores)  # how many tokens score higher
    kept = scores > -math.inf
    if draws.top_ks[row] > 0:
        kept &= higher < draws.top_ks[row]
    if draws.top_ps[row] < 1:
        mass = (z.double().exp() * kept)[order]
        above = (mass.cumsum(0) - mass)[higher]
        kept &= (above < draws.top_ps[row] * mass.sum()) | (higher == 0)
    return kept & (z.exp() >= draws.min_ps[row])


def _is_backed_runner_up(scores: list[Tensor], drafts: list[int], at: int, window: int) -> bool:
    if window == 0 or at + window >= len(drafts):
        return False

    def has_rank(draw: int, rank: int) -> bool:
        ranked = _ranking(scores[draw])[rank : rank + 1].tolist() == [drafts[draw]]
        return ranked and bool(scores[draw][drafts[draw]] > -math.inf)

    return has_rank(at, 1) and all(has_rank(at + ahead, 0) for ahead in range(1, window + 1))


def _verify(
    scores: list[Tensor],
    drafts: list[int],
    draws: SamplingMetadata,
    row: int,
    strategy: Strategy,
    window: int,
) -> tuple[list[int], Reason]:
    temperature = 0.0 if strategy == Strategy.GREEDY else float(draws.temperatures[row])
    refuses = strategy == Strategy.REJECT_ALL or draws.modes[row] == Mode.REFUSE
    stops = _of_row(draws.stops, draws.stop_starts, row).tolist()
    emitted: list[int] = []
    for at, score in enumerate(scores):
        position = int(draws.positions[row]) + at
        if score.max() == -math.inf:
            return emitted, Reason.NO_TOKEN
        if temperature == 0:
            winner = int(score.argmax())
            kept = torch.arange(len(score)) == winner
        else:
            z = (score - score.max()) / temperature
            kept = _kept(score, z, draws, row)
            noisy = z + noise(int(draws.keys[row]), position, len(z))
            winner = int(noisy.masked_fill(~kept, -math.inf).argmax())

        if refuses or at == len(drafts):
            accepted = False
        elif strategy == Strategy.NUCLEUS:
            accepted = bool(kept[drafts[at]]) or _is_backed_runner_up(scores, drafts, at, window)
        else:
            accepted = strategy == Strategy.ACCEPT_ALL or drafts[at] == winner

        emitted.append(drafts[at] if accepted else winner)
        if emitted[-1] in stops and strategy != Strategy.ACCEPT_ALL:
            return emitted, Reason.STOP
        if position + 1 >= draws.max_lengths[row]:
            return emitted, Reason.LENGTH
        if not accepted:
            break
    return emitted, Reason.NONE
