"""One step of continuous batching: schedule, draft, run, verify, commit."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from ..protocol.card import WorkerCard
from ..protocol.errors import InvalidRequest, RequestError
from ..protocol.events import Load, Stats
from ..protocol.outputs import Output
from ..protocol.requests import Request
from .costs import StepCosts, Work
from .drafting.speculator import Speculator
from .features import Turns
from .scheduler import Plan, Scheduler
from .search.base import Search, Vocabulary
from .search.beams import BeamSearch
from .search.grammar import Grammar
from .search.samples import Samples
from .sequence import Sequence, SequenceGroup
from .step import Result, Runner, Span, Step

_NO_DRAFTS: list[int] = []


@dataclass(frozen=True)
class Parts:
    """What an engine is given, so that it needs no tensors of its own."""

    runner: Runner
    costs: StepCosts
    speculator: Speculator
    vocabulary: Vocabulary
    compile_grammar: Callable[[str], Grammar]
    max_adapters: int = 0
    greedy_only: bool = False


class Engine:
    """`prepare` may run on any thread. Everything else belongs to one."""

    def __init__(self, card: WorkerCard, parts: Parts) -> None:
        self.card, self.parts = card, parts
        self.scheduler = Scheduler(card.capacity, parts.max_adapters)
        self._searches: dict[SequenceGroup, Search] = {}
        self._seq_groups: dict[str, SequenceGroup] = {}
        self._turns = Turns()
        self._batch_sizes: Counter[int] = Counter()
        self._sequences, self._busy_s = 0, 0.0

    @property
    def idle(self) -> bool:
        return not self._seq_groups

    @property
    def stats(self) -> Stats:
        sizes, drafts = dict(self._batch_sizes), self.parts.speculator.counts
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
        return self.scheduler.load(self.parts.costs.rates, self.parts.runner.resident_adapters())

    def prepare(self, request: Request) -> Search:
        """Do all the slow and fallible work for a request. Raises `InvalidRequest`."""
        self._check(request)
        parts = self.parts
        seq_group = SequenceGroup(request, self.card.identity.hasher(request))
        extras = parts.runner.prepare(request)
        seq_group.features = getattr(extras, "features", None)
        if request.beams:
            return BeamSearch(seq_group, parts.vocabulary, extras, request.beams)
        grammar = parts.compile_grammar(request.grammar) if request.grammar else None
        return Samples(seq_group, parts.vocabulary, extras, grammar)

    def add(self, search: Search) -> None:
        self.cancel(search.request.id)  # a router may retry here before its cancellation arrives
        self._seq_groups[search.request.id] = search.seq_group
        self._searches[search.seq_group] = search
        self.scheduler.add(search.seq_group)

    def cancel(self, request_id: str) -> None:
        if seq_group := self._seq_groups.pop(request_id, None):
            del self._searches[seq_group]
            self.parts.speculator.forget(seq_group)
            self.scheduler.remove(seq_group)

    def step(self) -> list[Output]:
        return self.run(self.scheduler.schedule())

    def run(self, plan: Plan) -> list[Output]:
        started = perf_counter()
        outputs = self._run_step(plan) if plan.sequences else []
        if (seq_group := plan.unready) and seq_group.features:
            try:
                self._turns.take(
                    seq_group.features, perf_counter() - started if plan.sequences else None
                )
            except RequestError as error:
                self.cancel(seq_group.request.id)
                outputs.append(Output(seq_group.request.id, finished=True, error=error))
        return outputs

    def _run_step(self, plan: Plan) -> list[Output]:
        searches = [self._searches[sequence.seq_group] for sequence in plan.sequences]
        step = self._build(plan, searches)
        started = perf_counter()
        result = self.parts.runner.run(step)
        seconds = perf_counter() - started
        self.parts.costs.observe(Work.of(step), seconds)
        self._busy_s += seconds
        self._sequences += len(step.spans)
        self._batch_sizes[1 << (len(step.spans) - 1).bit_length()] += 1
        return self._commit(plan, searches, step, result)

    def _build(self, plan: Plan, searches: list[Search]) -> Step:
        spans: list[Span] = []
        scorings, drawing, drawn_spans = [], [], []
        for search, sequence, count in zip(searches, plan.sequences, plan.counts, strict=True):
            start, tokens = sequence.computed, sequence.tokens
            span = Span(tokens[start : start + count], start, sequence.table.packed, search.extras)
            if search.scoring and (scoring := search.scoring_of(span, len(spans))):
                scorings.append(scoring)
            if start + count == len(tokens) and search.draws:
                drawing.append((search, sequence))
                drawn_spans.append(len(spans))
            spans.append(span)
        drafts, draws = self.parts.speculator.draft(self.scheduler, plan, drawing), []
        for index, (search, sequence) in zip(drawn_spans, drawing, strict=True):
            if guesses := drafts.get(sequence, _NO_DRAFTS):
                spans[index].tokens.extend(guesses)
                spans[index] = spans[index]._replace(tables=sequence.table.packed)
            draws.append(search.draw(sequence, index, guesses))
        return Step(plan.copies, spans, draws, scorings)

    def _commit(
        self, plan: Plan, searches: list[Search], step: Step, result: Result
    ) -> list[Output]:
        scheduler, speculator = self.scheduler, self.parts.speculator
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
            speculator.judge(search, sequence, tokens)
        outputs = [search.take_output() for search in touched if search.has_news]
        for output in outputs:
            if output.finished:
                self.cancel(output.request_id)
        return outputs

    def _feed(
        self, search: Search, sequence: Sequence, count: int, touched: dict[Search, None]
    ) -> None:
        """Commit a span that drew nothing: a chunk, or the end of a request for no tokens."""
        if search not in touched:
            self.scheduler.advance(sequence, sequence.computed + count)
            if sequence.computed == len(sequence.tokens):
                search.finish_empty(self.scheduler)
                touched[search] = None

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
        if self.parts.greedy_only and not request.beams and any(sampling.temperatures):
            raise InvalidRequest(
                f"temperature is {max(sampling.temperatures)}, but this model is served with the "
                "greedy strategy, which accepts only 0.",
                "temperature",
            )
