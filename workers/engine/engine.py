"""One step of continuous batching: schedule, submit, commit."""

from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from msgspec.structs import replace

from ..protocol.card import WorkerCard
from ..protocol.errors import InvalidRequest, RequestError
from ..protocol.events import Load, Stats
from ..protocol.outputs import Output
from ..protocol.requests import Request
from .admission import AdmissionPolicy, first_come_first_served
from .costs import StepCosts, Work
from .drafting.speculator import Speculator
from .encoder_budget import EncoderBudget
from .runner import Future, Runner
from .scheduler import Plan, Scheduler
from .search.base import Search, Vocabulary
from .search.beams import BeamSearch
from .search.grammar import Grammar
from .search.samples import ParallelSampling
from .sequence import Sequence, SequenceGroup
from .step import Result, Span, Step

_NO_DRAFTS: list[int] = []


class _Submitted(NamedTuple):
    plan: Plan
    searches: list[Search]  # for each span
    step: Step
    at_s: float
    future: Future


class Engine:
    """`prepare` may run on any thread. Everything else belongs to one."""

    def __init__(
        self,
        card: WorkerCard,
        runner: Runner,
        costs: StepCosts,
        speculator: Speculator,
        vocabulary: Vocabulary,
        compile_grammar: Callable[[str], Grammar],
        *,
        max_adapters: int = 0,
        greedy_only: bool = False,
        admission: AdmissionPolicy = first_come_first_served,
    ) -> None:
        self.card, self.runner, self.costs, self.speculator = card, runner, costs, speculator
        self.vocabulary, self.compile_grammar = vocabulary, compile_grammar
        self.scheduler = Scheduler(card.capacity, max_adapters, admission)
        self._greedy_only = greedy_only
        self._unfinished: dict[str, SequenceGroup] = {}  # by request id
        self._searches: dict[SequenceGroup, Search] = {}
        self._ended: list[SequenceGroup] = []  # whose blocks the step in progress may still write
        self._stepping = False
        self._encoder_budget = EncoderBudget()
        self._batch_sizes: Counter[int] = Counter()
        self._sequences, self._busy_s = 0, 0.0

    @property
    def idle(self) -> bool:
        return not self._unfinished

    @property
    def stats(self) -> Stats:
        sizes, drafts = dict(self._batch_sizes), self.speculator.counts
        return Stats(
            steps=sum(sizes.values()),
            sequences=self._sequences,
            batch_sizes=sizes,
            busy_s=self._busy_s,
            drafts=drafts.drafted,
            accepted_drafts=drafts.accepted,
            preemptions=self.scheduler.preemptions,
            evictions=self.scheduler.pool.evictions,
        )

    def load(self) -> Load:
        return self.scheduler.load(self.costs.rates, self.runner.resident_adapters())

    def prepare(self, request: Request) -> Search:
        """Do all the slow and fallible work for a request. Raises `InvalidRequest`."""
        self._check(request)
        hasher = self.card.identity.hasher(request)
        seq_group = SequenceGroup(request, hasher, self.runner.prepare(request))
        if request.beams:
            return BeamSearch(seq_group, self.vocabulary, request.beams)
        grammar = self.compile_grammar(request.grammar) if request.grammar else None
        return ParallelSampling(seq_group, self.vocabulary, grammar)

    def add(self, search: Search) -> None:
        self.cancel(search.request.id)  # a router may retry here before its cancellation arrives
        self._unfinished[search.request.id] = search.seq_group
        self._searches[search.seq_group] = search
        self.scheduler.add(search.seq_group)

    def cancel(self, request_id: str) -> None:
        if seq_group := self._unfinished.pop(request_id, None):
            self._ended.append(seq_group)
            if not self._stepping:
                self._release_ended()

    def step(self, meanwhile: Callable[[], None] = lambda: None) -> list[Output]:
        """`meanwhile` is the host's other work, and may add and cancel requests.

        It runs once the step is scheduled: beside the device if there is one, and otherwise
        first, so that nothing it sends waits for the step.
        """
        self._stepping = True
        plan, overlaps = self.scheduler.schedule(), self.runner.asynchronous
        if not overlaps:
            meanwhile()
        started = perf_counter()
        submitted = self._submit(plan) if plan.sequences else None
        if overlaps:
            meanwhile()
        outputs = self._commit(submitted) if submitted else []
        if plan.needs_images:
            step_s = perf_counter() - started if submitted else None
            outputs += self._encode_images(plan.needs_images, step_s)
        self._stepping = False
        self._release_ended()
        return outputs

    def _submit(self, plan: Plan) -> _Submitted:
        searches = [self._searches[sequence.seq_group] for sequence in plan.sequences]
        step = self._build(plan, searches)
        return _Submitted(plan, searches, step, perf_counter(), self.runner.submit(step))

    def _build(self, plan: Plan, searches: list[Search]) -> Step:
        spans: list[Span] = []
        scorings, drawing, drawn_spans = [], [], []
        for search, sequence, count in zip(searches, plan.sequences, plan.counts, strict=True):
            seq_group, start = sequence.seq_group, sequence.computed
            end, tables = start + count, sequence.table.packed
            images = seq_group.images.rows(start, end) if seq_group.images else ()
            span = Span(
                sequence.tokens[start:end].tolist(), start, tables, seq_group.adapter, images
            )
            if search.scoring and (scoring := search.scoring_of(span, len(spans))):
                scorings.append(scoring)
            if end == len(sequence.tokens) and search.draws:
                drawing.append((search, sequence))
                drawn_spans.append(len(spans))
            spans.append(span)
        drafted, draws = self.speculator.draft(self.scheduler, plan, drawing), []
        for index, (search, sequence) in zip(drawn_spans, drawing, strict=True):
            if drafts := drafted.get(sequence, _NO_DRAFTS):
                tokens = spans[index].tokens + drafts
                spans[index] = replace(spans[index], tokens=tokens, tables=sequence.table.packed)
            draws.append(search.draw(sequence, index, drafts))
        if self.card.capacity.states:
            spans = [
                replace(span, state=each.feed_state(each.table, span.start, len(span.tokens)))
                for span, each in zip(spans, plan.sequences, strict=True)
            ]
        return Step(plan.copies, spans, draws, scorings)

    def _commit(self, submitted: _Submitted) -> list[Output]:
        plan, searches, step, submitted_at_s, future = submitted
        result = future.result()
        self._account(step, perf_counter() - submitted_at_s)
        cancelled = set(self._ended)
        outputs = [
            search.take_output()
            for search in self._advance(plan, searches, step, result)
            if search.has_output and search.seq_group not in cancelled
        ]
        for output in outputs:
            if output.finished:
                self.cancel(output.request_id)
        return outputs

    def _advance(
        self, plan: Plan, searches: list[Search], step: Step, result: Result
    ) -> dict[Search, None]:
        """Give each sequence its part of the result. Return the searches that may have output."""
        scheduler, speculator = self.scheduler, self.speculator
        for scoring, scores in zip(step.scorings, result.scores, strict=True):
            searches[scoring.span].add_scores(scores)
        touched: dict[Search, None] = {}
        if len(step.draws) < len(step.spans):
            for index in sorted({*range(len(step.spans))} - {draw.span for draw in step.draws}):
                self._feed(searches[index], plan.sequences[index], plan.counts[index], touched)
        for row, (draw, tokens) in enumerate(zip(step.draws, result.tokens, strict=True)):
            search, sequence = searches[draw.span], plan.sequences[draw.span]
            touched[search] = None
            try:
                search.commit(scheduler, sequence, tokens, result.logprobs.get(row))
            except RequestError as error:
                search.output.error = error
            speculator.observe(search, sequence, tokens)
        return touched

    def _feed(
        self, search: Search, sequence: Sequence, count: int, touched: dict[Search, None]
    ) -> None:
        """Commit a span that drew nothing: a chunk, or the end of a request for no tokens."""
        if search not in touched:
            self.scheduler.advance(sequence, sequence.computed + count)
            if sequence.computed == len(sequence.tokens):
                search.finish_empty(self.scheduler)
                touched[search] = None

    def _account(self, step: Step, seconds: float) -> None:
        self.costs.observe(Work.of(step), seconds)
        self._busy_s += seconds
        self._sequences += len(step.spans)
        self._batch_sizes[1 << (len(step.spans) - 1).bit_length()] += 1

    def _encode_images(self, seq_group: SequenceGroup, step_s: float | None) -> list[Output]:
        """Return the request's last output, if one of its images turns out to be bad."""
        try:
            if seq_group.images and seq_group not in self._ended:
                self._encoder_budget.spend(seq_group.images, step_s)
        except RequestError as error:
            self.cancel(seq_group.request.id)
            return [Output(seq_group.request.id, finished=True, error=error)]
        return []

    def _release_ended(self) -> None:
        for seq_group in self._ended:
            del self._searches[seq_group]
            self.speculator.forget(seq_group)
            self.scheduler.remove(seq_group)
        self._ended.clear()

    def _check(self, request: Request) -> None:
        self.card.capacity.check(request)
        size, sampling = self.card.vocabulary, request.sampling
        for name, ids in {
            "prompt": request.prompt,
            "prediction": request.prediction,
            "logit_bias": sampling.logit_bias,
            "stop_token_ids": request.stops.token_ids,
        }.items():
            if ids and not 0 <= min(ids) <= max(ids) < size:
                raise InvalidRequest(f"{name} holds a token id outside 0 to {size - 1}.", name)
        if self._greedy_only and not request.beams and any(sampling.temperatures):
            raise InvalidRequest(
                f"temperature is {max(sampling.temperatures)}, but this model is served with the "
                "greedy strategy, which accepts only 0.",
                "temperature",
            )
