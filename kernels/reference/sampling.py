"""The reference for sampling. It follows `kernels/sampling.py` as directly as possible."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..sampling import MAX_SCORE, Logprobs, Mode, SamplerOutput, SamplingMetadata, Strategy


def noise(key: int, position: int, vocabulary: int) -> Tensor:
    """Return the Gumbel noise of every token at one position."""
    k = (key + position * 0x9E3779B97F4A7C15) % 2**64
    k = (k ^ k >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    k = (k ^ k >> 27) * 0x94D049BB133111EB % 2**64
    k ^= k >> 31
    tokens = np.arange(vocabulary, dtype=np.uint32)
    h = _mix32(_mix32(tokens ^ np.uint32(k % 2**32)) + np.uint32(k >> 32))
    v = ((torch.from_numpy(h.astype(np.float32)) + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-v))


def sample(
    logits: Tensor, metadata: SamplingMetadata, strategy: Strategy, window: int, out: SamplerOutput
) -> None:
    """Implement `Kernels.sample`, one sequence at a time."""
    out.tokens.fill_(-1)
    for seq, (start, end) in enumerate(pairwise(metadata.starts.tolist())):
        tokens: list[int] = []
        if start < end:
            scores = [_scores(logits[row], metadata, seq, row) for row in range(start, end)]
            drafts = metadata.drafts[start : end - 1].tolist()
            tokens = _verify(scores, drafts, metadata, seq, strategy, window)
        out.tokens[start : start + len(tokens)] = torch.tensor(tokens, dtype=torch.int32)
        out.counts[seq] = len(tokens)


def logprobs(logits: Tensor, tokens: Tensor, counts: Tensor, out: Logprobs) -> None:
    """Implement `Kernels.logprobs`, one row at a time."""
    for row, (token, count) in enumerate(zip(tokens.tolist(), counts.tolist(), strict=True)):
        if token >= 0 and count >= 0:
            scores = _cleaned(logits[row])
            values = _cleaned(scores.log_softmax(0))
            best = _ranking(scores)[:count]
            out.chosen[row] = values[token]
            out.top_tokens[row, :count] = best
            out.top_values[row, :count] = values[best]


def process_logits(
    logits: Tensor, metadata: SamplingMetadata, strategy: Strategy, out: Tensor
) -> None:
    """Implement `Kernels.process_logits`, one row at a time on the host."""
    logits = logits.cpu()
    metadata = SamplingMetadata(**{name: value.cpu() for name, value in vars(metadata).items()})
    for seq, (start, end) in enumerate(pairwise(metadata.starts.tolist())):
        temperature = 0.0 if strategy == Strategy.GREEDY else float(metadata.temperatures[seq])
        for row in range(start, end):
            scores = _scores(logits[row], metadata, seq, row)
            if temperature and scores.max() > -math.inf:
                kept = _kept(scores, (scores - scores.max()) / temperature, metadata, seq)
                scores = (scores / temperature).masked_fill(~kept, -math.inf)
            out[row] = scores


def _mix32(h: np.ndarray) -> np.ndarray:
    h = (h ^ h >> 16) * np.uint32(0x85EBCA6B)
    h = (h ^ h >> 13) * np.uint32(0xC2B2AE35)
    return h ^ h >> 16


def _cleaned(logits: Tensor) -> Tensor:
    return logits.clamp(max=MAX_SCORE).masked_fill(logits.isnan(), -math.inf)


def _ranking(scores: Tensor) -> Tensor:
    return scores.argsort(descending=True, stable=True)


def _of_sequence(values: Tensor, starts: Tensor, seq: int) -> Tensor:
    return values[int(starts[seq]) : int(starts[seq + 1])]


def _scores(logits: Tensor, metadata: SamplingMetadata, seq: int, row: int) -> Tensor:
    """Return the scores of one logits row after penalties, biases and masks (steps 1 to 3)."""
    scores = _cleaned(logits)
    vocabulary = len(scores)
    accepted = metadata.drafts[int(metadata.starts[seq]) : row]
    history = _of_sequence(metadata.history, metadata.history_starts, seq)
    if len(history):
        history = torch.cat([history, accepted])
        seen, repetition = scores[history], metadata.repetition_penalties[seq]
        scores[history] = torch.where(seen > 0, seen / repetition, seen * repetition)
        counts = history[int(metadata.prompt_lengths[seq]) :].bincount(minlength=vocabulary)
        scores -= counts * metadata.frequency_penalties[seq]
        scores -= (counts > 0) * metadata.presence_penalties[seq]
    biased = _of_sequence(metadata.bias_tokens, metadata.bias_starts, seq)
    scores[biased] += _of_sequence(metadata.biases, metadata.bias_starts, seq)
    if metadata.mask_rows[row] >= 0:
        tokens = torch.arange(vocabulary)
        words = metadata.masks[int(metadata.mask_rows[row])][tokens // 32]
        scores[(words >> tokens % 32) & 1 == 0] = -math.inf
    if metadata.positions[seq] + len(accepted) < metadata.min_lengths[seq]:
        scores[_of_sequence(metadata.stops, metadata.stop_starts, seq)] = -math.inf
    return scores.clamp(max=MAX_SCORE)


def _kept(scores: Tensor, z: Tensor, metadata: SamplingMetadata, seq: int) -> Tensor:
    """Return which tokens top-k, top-p and min-p keep (step 5)."""
    order = _ranking(scores)
    higher = torch.searchsorted(-scores[order], -scores)  # how many tokens score higher
    kept = scores > -math.inf
    if metadata.top_ks[seq] > 0:
        kept &= higher < metadata.top_ks[seq]
    if metadata.top_ps[seq] < 1:
        mass = (z.double().exp() * kept)[order]
        above = (mass.cumsum(0) - mass)[higher]
        kept &= (above < metadata.top_ps[seq] * mass.sum()) | (higher == 0)
    return kept & (z.exp() >= metadata.min_ps[seq])


def _is_backed_runner_up(scores: list[Tensor], drafts: list[int], index: int, window: int) -> bool:
    """Whether a draft is the second choice, and the next `window` drafts are first choices."""
    if window == 0 or index + window >= len(drafts):
        return False

    def has_rank(row: int, rank: int) -> bool:
        ranked = _ranking(scores[row])[rank : rank + 1].tolist() == [drafts[row]]
        return ranked and bool(scores[row][drafts[row]] > -math.inf)

    return has_rank(index, 1) and all(has_rank(index + ahead, 0) for ahead in range(1, window + 1))


def _verify(
    scores: list[Tensor],
    drafts: list[int],
    metadata: SamplingMetadata,
    seq: int,
    strategy: Strategy,
    window: int,
) -> list[int]:
    """Return the tokens that one sequence emits."""
    temperature = 0.0 if strategy == Strategy.GREEDY else float(metadata.temperatures[seq])
    refuses = strategy == Strategy.REJECT_ALL or metadata.modes[seq] == Mode.REFUSE
    stops = _of_sequence(metadata.stops, metadata.stop_starts, seq).tolist()
    emitted: list[int] = []
    for index, score in enumerate(scores):
        position = int(metadata.positions[seq]) + index
        if score.max() == -math.inf:
            break
        if temperature == 0:
            winner = int(score.argmax())
            kept = torch.arange(len(score)) == winner
        else:
            z = (score - score.max()) / temperature
            kept = _kept(score, z, metadata, seq)
            noisy = z + noise(int(metadata.keys[seq]), position, len(z))
            winner = int(noisy.masked_fill(~kept, -math.inf).argmax())

        if refuses or index == len(drafts):
            accepted = False
        elif strategy == Strategy.NUCLEUS:
            accepted = bool(kept[drafts[index]]) or _is_backed_runner_up(
                scores, drafts, index, window
            )
        else:
            accepted = strategy == Strategy.ACCEPT_ALL or drafts[index] == winner

        emitted.append(drafts[index] if accepted else winner)
        if emitted[-1] in stops and strategy != Strategy.ACCEPT_ALL:
            break
        if not accepted or position + 1 >= metadata.max_lengths[seq]:
            break
    return emitted
