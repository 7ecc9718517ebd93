"""A runner whose pages hold token ids, so that a wrong block table gives a wrong token.

Its recurrent state is a hash of the tokens fed, so a wrong resume or rollback does too.
"""

import math
import random
from array import array
from collections import Counter, deque
from functools import lru_cache, partial, reduce
from types import SimpleNamespace

from msgspec.structs import astuple, replace

from prefixserve.workers.common.protocol.hashing import CacheIdentity
from prefixserve.workers.common.protocol.outputs import TokenLogprobs
from prefixserve.workers.common.protocol.worker_info import WorkerInfo
from prefixserve.workers.engine.drafting.speculator import Speculator
from prefixserve.workers.engine.engine import Engine
from prefixserve.workers.engine.pipeline import PipelinedEngine
from prefixserve.workers.engine.sampling.vocabulary import Vocabulary
from prefixserve.workers.engine.step import (
    Constraint,
    ImageKey,
    ImageRows,
    QueryChunk,
    SamplingRequest,
    Step,
    StepResult,
)
from prefixserve.workers.engine.step_costs import StepCosts, StepWork

SIZE = 6


@lru_cache(1 << 16)
def distribution(seen):
    """Logprobs that depend on every token that each cache group can see."""
    rng = random.Random(repr(seen))
    weights = [rng.random() ** 3 + 1e-3 for _ in range(SIZE)]
    return [math.log(weight / sum(weights)) for weight in weights]


def visible(tokens, windows, recurrent=False):
    seen = tuple(tuple(tokens[-(window or len(tokens)) :]) for window in windows)
    return (*seen, reduce(absorb, tokens, 0)) if recurrent else seen


def absorb(state, token):
    return hash((state, token))


def pick(logprobs, temperature, key, position):
    if temperature == 0:
        return max(range(SIZE), key=logprobs.__getitem__)
    return random.Random(f"{key}/{position}").choices(range(SIZE), map(math.exp, logprobs))[0]


def entry(logprobs, token, count):
    ranked = sorted(enumerate(logprobs), key=lambda pair: -pair[1])
    return TokenLogprobs(logprobs[token], tuple(ranked[:count]))


def letters(tokens):
    return "".join(chr(ord("a") + token) for token in tokens)


def spelled_out(step, constraints):
    """The same step with a chunk and a sampling request for each row of its decodes."""
    rows, chunks, sampling_requests = step.decodes, [], []
    tokens, starts = array("i", rows.tokens).tolist(), array("i", rows.starts)
    query_lens = array("i", rows.query_lens) or [1] * len(rows)
    for at, (count, start) in enumerate(zip(query_lens, starts, strict=True)):
        fed, tokens = tokens[:count], tokens[count:]
        tables, state = tuple(each[at] for each in rows.tables), rows.states[at : at + 1]
        chunks.append(QueryChunk(fed, start, tables, rows.adapters[at], (), *state))
        constraint = astuple(constraints.get(at, Constraint()))
        sampling_requests.append(SamplingRequest(at, rows.params[at], count - 1, *constraint))
    assert not tokens
    later, prompt_logprobs_requests = (
        [replace(each, chunk_index=each.chunk_index + len(rows)) for each in part]
        for part in (step.sampling_requests, step.prompt_logprobs_requests)
    )
    return Step(
        step.copies, [*chunks, *step.chunks], sampling_requests + later, prompt_logprobs_requests
    )


class FakeImages:
    """Each medium takes `length` calls to encode. They mark every chunk with the request's salt."""

    def __init__(self, request):
        self.salt, self.calls_left = request.salt, sum(media.length for media in request.media)

    def ready(self, cached_tokens):
        return not self.calls_left

    def encode(self):
        self.calls_left -= 1
        return False

    def rows(self, start, end):
        return (ImageRows(ImageKey(self.salt, b"", 0), 0, []),)


class FakeRunner:
    asynchronous = False

    def __init__(self, capacity):
        self.capacity = capacity
        self.pages = [[None] * capacity.block_size for _ in range(capacity.blocks)]
        self.slots, self.log = [None] * capacity.states, [None] * capacity.log_rows
        self.pool = self.state_pool = None  # if set, writes are checked against them
        self.steps = []
        self.queue, self._last_tokens = deque(), None

    def prepare(self, request):
        return SimpleNamespace(images=FakeImages(request))

    def resident_adapters(self):
        return frozenset()

    def forget_images(self):
        pass

    def submit(self, step):
        """If asynchronous, it touches its pages as late as a device might, though in order."""
        self._check_writes(step)
        queued = SimpleNamespace(step=step, constraints=step.decodes.constraints, result=None)
        self.queue.append(queued)

        def result():
            while queued.result is None:
                first = self.queue.popleft()
                first.result = self._run_decodes(first.step, first.constraints)
            return queued.result

        if not self.asynchronous:
            result()
        return SimpleNamespace(result=result)

    def constrain(self, constraints):
        assert self.queue[-1].constraints is None
        self.queue[-1].constraints = constraints

    def _check_writes(self, step):
        for chunk in spelled_out(step, {}).chunks if self.pool else ():
            for group in range(len(self.capacity.windows)):
                slots = self._cells(chunk, group, chunk.start, chunk.start + len(chunk.tokens))
                assert all(self.pool.is_writable(block) for block, _, _ in slots)
            if self.state_pool:
                written = [chunk.state.target, *(slot for _, slot in chunk.state.snapshots)]
                assert all(map(self.state_pool.is_writable, written))

    def _run_decodes(self, step, constraints):
        count, plain = len(step.decodes), spelled_out(step, constraints)
        for at, chunk in enumerate(plain.chunks[:count]):
            [(block, offset, _)] = self._cells(chunk, 0, chunk.start - 1, chunk.start)
            tokens = [self._last_tokens[chunk.tokens[0]]] if step.decodes.carried else chunk.tokens
            plain.chunks[at] = replace(chunk, tokens=tokens, images=self.pages[block][offset][4])
        result = self.run(plain)
        self._last_tokens = [(tokens or [0])[0] for tokens in result.tokens]
        if any(sampling.drafts for sampling in plain.sampling_requests):
            self._last_tokens = None
        return result

    def run(self, step):
        """`step` is spelled out."""
        self.steps.append(step)
        assert sum(len(chunk.tokens) for chunk in step.chunks) <= self.capacity.step_tokens
        assert len(step.chunks) <= self.capacity.sequences
        assert not {s for s, _ in step.copies} & {t for _, t in step.copies}
        for source, target in step.copies:
            self.pages[target] = self.pages[source][:]
        for chunk in step.chunks:
            self._write(chunk)
        self._states = self._recur(step.chunks) if self.capacity.states else None
        sampled = [
            self._sample(step.chunks[sampling.chunk_index], sampling)
            for sampling in step.sampling_requests
        ]
        logprobs = {
            r: d[1] for r, d in enumerate(sampled) if step.sampling_requests[r].params.logprobs >= 0
        }
        scores = [
            self._score(step.chunks[logprobs_request.chunk_index], logprobs_request)
            for logprobs_request in step.prompt_logprobs_requests
        ]
        last_tokens = array("i", [tokens[-1] for tokens, _ in sampled]).tobytes()
        return StepResult([tokens for tokens, _ in sampled], last_tokens, logprobs, scores)

    def _cells(self, chunk, group, start, end):
        table, size = array("i", chunk.tables[group]), self.capacity.block_size
        slots = [(table[at // size], at % size, at) for at in range(start, end)]
        assert all(block >= 0 for block, _, _ in slots), "a released block is still needed"
        return slots

    def _write(self, chunk):
        for group in range(len(self.capacity.windows)):
            slots = self._cells(chunk, group, chunk.start, chunk.start + len(chunk.tokens))
            for (block, offset, at), token in zip(slots, chunk.tokens, strict=True):
                self.pages[block][offset] = (token, at, group, chunk.adapter, chunk.images)

    def _recur(self, chunks):
        """Return the state after each token, by the chunk's id and the sequence's length."""
        states, touched = {}, Counter()
        for chunk in chunks:
            plan, owner = chunk.state, (chunk.adapter, chunk.images)
            sure = len(chunk.tokens) - len(plan.logs)
            saves = [*plan.snapshots, *[(sure, plan.target)] * bool(sure)]
            written = {slot for _, slot in saves}
            assert len(written) == len(saves)
            assert not any(other.state.source in written for other in chunks if other is not chunk)
            touched.update([*written, *(("row", row) for row in (*plan.replays, *plan.logs))])
            state, length, saved_by = self.slots[plan.source] if plan.source >= 0 else (0, 0, owner)
            assert (length + len(plan.replays), saved_by) == (chunk.start, owner)
            state = reduce(absorb, [self.log[row] for row in plan.replays], state)
            for length, token in enumerate(chunk.tokens, chunk.start + 1):
                state = states[id(chunk), length] = absorb(state, token)
            for count, slot in saves:
                self.slots[slot] = (
                    states[id(chunk), chunk.start + count],
                    chunk.start + count,
                    owner,
                )
            for row, token in zip(plan.logs, chunk.tokens[sure:], strict=True):
                self.log[row] = token
        assert max(touched.values(), default=1) == 1
        return states

    def _read(self, chunk, length):
        seen = []
        for group, window in enumerate(self.capacity.windows):
            slots = self._cells(chunk, group, max(0, length - (window or length)), length)
            cells = [self.pages[block][offset] for block, offset, _ in slots]
            expected = [(at, group, chunk.adapter, chunk.images) for *_, at in slots]
            assert [cell[1:] for cell in cells] == expected
            seen.append(tuple(cell[0] for cell in cells))
        if self._states:
            seen.append(self._states[id(chunk), length])
        return distribution(tuple(seen))

    def _sample(self, chunk, sampling):
        tokens, entries, end = [], [], chunk.start + len(chunk.tokens)
        for length in range(end - sampling.drafts, end + 1):
            logprobs = self._read(chunk, length)
            tokens.append(pick(logprobs, sampling.params.temperature, sampling.params.key, length))
            entries.append(entry(logprobs, tokens[-1], sampling.params.logprobs))
            if length == end or chunk.tokens[length - chunk.start] != tokens[-1]:
                break
        return tokens, entries

    def _score(self, chunk, logprobs_request):
        first = chunk.start + logprobs_request.offset + 1
        return [
            entry(self._read(chunk, length), target, logprobs_request.logprobs)
            for length, target in enumerate(logprobs_request.targets, first)
        ]


class FixedCosts(StepCosts):
    """A step costs `step_s`, and `token_s` for each token, whatever the clock says."""

    def __init__(self, step_s=1.0, token_s=0.0, buckets=()):
        works = [StepWork(n, d, p, c) for n in (1, 3, 6, 12, 40, 99, 999) for d, p, c in _VARIED]
        padded = [min((n for n in buckets if n >= w.tokens), default=w.tokens) for w in works]
        seconds = [step_s + token_s * tokens for tokens in padded]
        super().__init__(zip(works, seconds, strict=True), buckets=buckets)

    def observe(self, work, seconds):
        pass


_VARIED = ((0, 0, 0), (1, 0, 0), (0, 9, 0), (0, 0, 9))


def fake_engine(
    capacity, drafters=(), costs=None, decode=letters, reasoning=None, stages=1, **options
):
    runner, costs = FakeRunner(capacity), costs or FixedCosts()
    worker_info = WorkerInfo(
        CacheIdentity("fake", "int", capacity.block_size), capacity, SIZE, "fake"
    )
    speculator = Speculator(list(drafters), costs, max_drafts=5)
    vocabulary = Vocabulary(SIZE, decode, reasoning)
    kind = partial(PipelinedEngine, stages=stages) if stages > 1 else Engine
    engine = kind(worker_info, runner, costs, speculator, vocabulary, None, **options)
    runner.pool = engine.scheduler.pool
    runner.state_pool = engine.scheduler.cache.states if capacity.states else None
    return engine
