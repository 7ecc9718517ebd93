"""A runner whose pages hold token ids, so that a wrong block table gives a wrong token.

Its recurrent state is a hash of the tokens fed, so a wrong resume or rollback does too.
"""

import math
import random
from array import array
from collections import Counter, deque
from functools import lru_cache, reduce
from types import SimpleNamespace

from msgspec.structs import astuple, replace

from prefixserve.workers.common.protocol.hashing import CacheIdentity
from prefixserve.workers.common.protocol.outputs import TokenLogprobs
from prefixserve.workers.common.protocol.worker_info import WorkerInfo
from prefixserve.workers.engine.drafting.speculator import Speculator
from prefixserve.workers.engine.engine import Engine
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
    """The same step with a span and a draw for each row of its decodes."""
    rows, spans, draws = step.decodes, [], []
    tokens, starts = array("i", rows.tokens).tolist(), array("i", rows.starts)
    query_lens = array("i", rows.query_lens) or [1] * len(rows)
    for at, (count, start) in enumerate(zip(query_lens, starts, strict=True)):
        fed, tokens = tokens[:count], tokens[count:]
        tables, state = tuple(each[at] for each in rows.tables), rows.states[at : at + 1]
        spans.append(QueryChunk(fed, start, tables, rows.adapters[at], (), *state))
        constraint = astuple(constraints.get(at, Constraint()))
        draws.append(SamplingRequest(at, rows.params[at], count - 1, *constraint))
    assert not tokens
    later, scorings = (
        [replace(each, span=each.span + len(rows)) for each in part]
        for part in (step.draws, step.scorings)
    )
    return Step(step.copies, [*spans, *step.spans], draws + later, scorings)


class FakeImages:
    """Each medium takes `length` calls to encode. They mark every span with the request's salt."""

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
        self.queue, self._drawn = deque(), None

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
        for span in spelled_out(step, {}).spans if self.pool else ():
            for group in range(len(self.capacity.windows)):
                places = self._places(span, group, span.start, span.start + len(span.tokens))
                assert all(self.pool.is_writable(block) for block, _, _ in places)
            if self.state_pool:
                written = [span.state.target, *(slot for _, slot in span.state.snapshots)]
                assert all(map(self.state_pool.is_writable, written))

    def _run_decodes(self, step, constraints):
        count, plain = len(step.decodes), spelled_out(step, constraints)
        for at, span in enumerate(plain.spans[:count]):
            [(block, offset, _)] = self._places(span, 0, span.start - 1, span.start)
            tokens = [self._drawn[span.tokens[0]]] if step.decodes.carried else span.tokens
            plain.spans[at] = replace(span, tokens=tokens, images=self.pages[block][offset][4])
        result = self.run(plain)
        self._drawn = [(tokens or [0])[0] for tokens in result.tokens]
        if any(draw.drafts for draw in plain.draws):
            self._drawn = None
        return result

    def run(self, step):
        """`step` is spelled out."""
        self.steps.append(step)
        assert sum(len(span.tokens) for span in step.spans) <= self.capacity.step_tokens
        assert len(step.spans) <= self.capacity.sequences
        assert not {s for s, _ in step.copies} & {t for _, t in step.copies}
        for source, target in step.copies:
            self.pages[target] = self.pages[source][:]
        for span in step.spans:
            self._write(span)
        self._states = self._recur(step.spans) if self.capacity.states else None
        drawn = [self._draw(step.spans[draw.span], draw) for draw in step.draws]
        logprobs = {r: d[1] for r, d in enumerate(drawn) if step.draws[r].params.logprobs >= 0}
        scores = [self._score(step.spans[scoring.span], scoring) for scoring in step.scorings]
        last_tokens = array("i", [tokens[-1] for tokens, _ in drawn]).tobytes()
        return StepResult([tokens for tokens, _ in drawn], last_tokens, logprobs, scores)

    def _places(self, span, group, start, end):
        table, size = array("i", span.tables[group]), self.capacity.block_size
        places = [(table[at // size], at % size, at) for at in range(start, end)]
        assert all(block >= 0 for block, _, _ in places), "a released block is still needed"
        return places

    def _write(self, span):
        for group in range(len(self.capacity.windows)):
            places = self._places(span, group, span.start, span.start + len(span.tokens))
            for (block, offset, at), token in zip(places, span.tokens, strict=True):
                self.pages[block][offset] = (token, at, group, span.adapter, span.images)

    def _recur(self, spans):
        """Return the state after each token, by the span's id and the sequence's length."""
        states, touched = {}, Counter()
        for span in spans:
            plan, owner = span.state, (span.adapter, span.images)
            sure = len(span.tokens) - len(plan.logs)
            saves = [*plan.snapshots, *[(sure, plan.target)] * bool(sure)]
            written = {slot for _, slot in saves}
            assert len(written) == len(saves)
            assert not any(other.state.source in written for other in spans if other is not span)
            touched.update([*written, *(("row", row) for row in (*plan.replays, *plan.logs))])
            state, length, saved_by = self.slots[plan.source] if plan.source >= 0 else (0, 0, owner)
            assert (length + len(plan.replays), saved_by) == (span.start, owner)
            state = reduce(absorb, [self.log[row] for row in plan.replays], state)
            for length, token in enumerate(span.tokens, span.start + 1):
                state = states[id(span), length] = absorb(state, token)
            for count, slot in saves:
                self.slots[slot] = states[id(span), span.start + count], span.start + count, owner
            for row, token in zip(plan.logs, span.tokens[sure:], strict=True):
                self.log[row] = token
        assert max(touched.values(), default=1) == 1
        return states

    def _read(self, span, length):
        seen = []
        for group, window in enumerate(self.capacity.windows):
            places = self._places(span, group, max(0, length - (window or length)), length)
            cells = [self.pages[block][offset] for block, offset, _ in places]
            expected = [(at, group, span.adapter, span.images) for *_, at in places]
            assert [cell[1:] for cell in cells] == expected
            seen.append(tuple(cell[0] for cell in cells))
        if self._states:
            seen.append(self._states[id(span), length])
        return distribution(tuple(seen))

    def _draw(self, span, draw):
        tokens, entries, end = [], [], span.start + len(span.tokens)
        for length in range(end - draw.drafts, end + 1):
            logprobs = self._read(span, length)
            tokens.append(pick(logprobs, draw.params.temperature, draw.params.key, length))
            entries.append(entry(logprobs, tokens[-1], draw.params.logprobs))
            if length == end or span.tokens[length - span.start] != tokens[-1]:
                break
        return tokens, entries

    def _score(self, span, scoring):
        first = span.start + scoring.offset + 1
        return [
            entry(self._read(span, length), target, scoring.logprobs)
            for length, target in enumerate(scoring.targets, first)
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


def fake_engine(capacity, drafters=(), costs=None, decode=letters, reasoning=None, **options):
    runner, costs = FakeRunner(capacity), costs or FixedCosts()
    worker_info = WorkerInfo(
        CacheIdentity("fake", "int", capacity.block_size), capacity, SIZE, "fake"
    )
    speculator = Speculator(list(drafters), costs, max_drafts=5)
    vocabulary = Vocabulary(SIZE, decode, reasoning)
    engine = Engine(worker_info, runner, costs, speculator, vocabulary, None, **options)
    runner.pool = engine.scheduler.pool
    runner.state_pool = engine.scheduler.cache.states if capacity.states else None
    return engine
