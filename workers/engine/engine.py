"""One step of continuous batching: schedule, submit, commit."""

from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ..cache.tiers.device_only import DeviceOnly
from ..common.protocol.errors import InvalidRequest, RequestError
from ..common.protocol.events import Load, Stats
from ..common.protocol.outputs import Output
from ..common.protocol.requests import Request
from ..common.protocol.worker_info import WorkerInfo
from .drafting.speculator import Speculator
from .encoder_budget import EncoderBudget
from .in_flight import InFlightBatch
from .runner import PendingStep, Runner
from .sampling.beams import BeamSearch
from .sampling.grammar import GrammarCompiler
from .sampling.parallel import ParallelSampling
from .sampling.request_state import RequestState
from .sampling.vocabulary import Vocabulary
from .scheduler.admission import AdmissionPolicy, shortest_first
from .scheduler.plan import StepPlan
from .scheduler.scheduler import Scheduler
from .sequence import SequenceGroup
from .step import Step
from .step_costs import StepCosts, StepWork


class _InFlight(NamedTuple):
    submission: InFlightBatch
    future: PendingStep
    at_s: float


class Engine:
    """`prepare` may run on any thread. Everything else belongs to one."""

    def __init__(
        self,
        worker_info: WorkerInfo,
        runner: Runner,
        costs: StepCosts,
        speculator: Speculator,
        vocabulary: Vocabulary,
        compile_grammar: GrammarCompiler,
        *,
        max_adapters: int = 0,
        greedy_only: bool = False,
        admission: AdmissionPolicy = shortest_first,
    ) -> None:
        self.worker_info, self.runner, self.costs, self.speculator = (
            worker_info,
            runner,
            costs,
            speculator,
        )
        self.vocabulary, self.compile_grammar = vocabulary, compile_grammar
        self.scheduler = Scheduler(worker_info.capacity, max_adapters, admission)
        self._greedy_only = greedy_only
        self._unfinished: dict[str, SequenceGroup] = {}  # by request id
        self._searches: dict[SequenceGroup, RequestState] = {}
        self._ended: list[SequenceGroup] = []  # which the step in progress has planned
        self._stepping = False
        self._in_flight: _InFlight | None = None  # submitted and advanced, but not committed
        self._drawn = np.zeros(0, np.int32)  # by the last step, unless one is in flight
        self._ended_at_s = 0.0  # of the last committed step
        self._encoder_budget = EncoderBudget()
        self._batch_sizes: Counter[int] = Counter()
        self._sequences, self._busy_s = 0, 0.0

    @property
    def idle(self) -> bool:
        return not self._unfinished and not self._in_flight

    @property
    def tiers(self) -> DeviceOnly:
        return self.scheduler.tiers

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
            tiers=self.tiers.stats,
        )

    def load(self) -> Load:
        return self.scheduler.load(self.costs.rates, self.runner.resident_adapters())

    def prepare(self, request: Request) -> RequestState:
        """Do all the slow and fallible work for a request. Raises `InvalidRequest`."""
        self._check(request)
        hasher = self.worker_info.identity.hasher(request)
        seq_group = SequenceGroup(request, hasher, self.runner.prepare(request))
        if request.beams:
            return BeamSearch(seq_group, self.vocabulary, request.beams)
        grammar = self.compile_grammar(request.grammar) if request.grammar else None
        return ParallelSampling(seq_group, self.vocabulary, grammar)

    def add(self, search: RequestState) -> None:
        self.cancel(search.request.id)  # a router may retry here before its cancellation arrives
        self._unfinished[search.request.id] = search.seq_group
        self._searches[search.seq_group] = search
        self.scheduler.add(search.seq_group)

    def cancel(self, request_id: str) -> None:
        if seq_group := self._unfinished.pop(request_id, None):
            self._searches[seq_group].close()
            for sequence in seq_group.sequences:
                self.scheduler.decoding.leave(sequence)
            self._ended.append(seq_group)
            if not self._stepping:
                self._release_ended()

    def step(self, meanwhile: Callable[[], None] = lambda: None) -> list[Output]:
        """Schedule a step, run it, and commit one: on a device, usually the one before.

        `meanwhile` is the host's other work, and may add and cancel requests. It runs beside the
        device if there is one, and otherwise first, so that nothing it sends waits for the step.
        """
        self.schedule()
        if self.asynchronous:
            self.submit()
            meanwhile()
        else:
            meanwhile()
            self.submit()
        return self.commit()

    @property
    def asynchronous(self) -> bool:
        return self.runner.asynchronous

    def schedule(self) -> None:
        self._stepping, self._previous = True, self._in_flight
        self._plan = (
            self.scheduler.schedule(self.costs.rates) if self._may_schedule else StepPlan(0)
        )

    def submit(self) -> None:
        self._in_flight = self._submit(self._plan)

    def commit(self) -> list[Output]:
        plan, previous, submitted = self._plan, self._previous, self._in_flight
        outputs = self._commit_one(previous, submitted)
        if plan.needs_images:
            step_s = perf_counter() - submitted.at_s if submitted else None
            outputs += self._encode_images(plan.needs_images, step_s)
        elif not (submitted or previous or self._ended):
            self.tiers.wait()
        self._stepping = False
        self._release_ended()
        return outputs

    @property
    def _may_schedule(self) -> bool:
        """Whether the next step can do without the result of the one in flight."""
        if not self._in_flight:
            return True
        overlaps = self.runner.asynchronous and self._in_flight.submission.predictable
        return overlaps and not (self.scheduler.decoding and self.speculator.worth_waiting)

    def _submit(self, plan: StepPlan) -> _InFlight | None:
        scheduler, speculator, overlaps = self.scheduler, self.speculator, self.runner.asynchronous
        if not plan.sequences and not (plan.decodes and scheduler.decoding):
            return None
        ahead = self._in_flight is not None
        drafting = not ahead and (speculator.worth_waiting if overlaps else speculator.enabled)
        drafts = speculator.draft(scheduler, plan, self._searches) if drafting else {}
        drawn = None if ahead else self._drawn
        submission = InFlightBatch(scheduler, plan, self._searches, drafts, drawn)
        self.tiers.save_evicted()
        at_s = perf_counter()
        future = self.runner.submit(submission.step)
        if overlaps and drafting and plan.decodes:
            speculator.note_wait(perf_counter() - self._ended_at_s)
        return _InFlight(submission, future, at_s)

    def _commit_one(self, previous: _InFlight | None, submitted: _InFlight | None) -> list[Output]:
        """The step before, if it is in flight. Otherwise this one, unless the next can overlap."""
        outputs = self._commit(previous) if previous else []
        if submitted:
            self._advance(submitted)
            if not previous and not self._may_schedule:
                self._in_flight = None
                return self._commit(submitted)
        return outputs

    def _advance(self, submitted: _InFlight) -> None:
        """By now the step before is committed, so all the tokens that this one feeds are known."""
        if submitted.submission.step.decodes.constraints is None:
            self.runner.constrain(self.scheduler.decoding.constraints())
        submitted.submission.advance()

    def _commit(self, submitted: _InFlight) -> list[Output]:
        submission, future, at_s = submitted
        result = future.result()
        started_s, self._ended_at_s = max(at_s, self._ended_at_s), perf_counter()
        self._account(submission.step, self._ended_at_s - started_s)
        if not self._in_flight:
            self._drawn = result.last_tokens()
        outputs = submission.commit(result, self.speculator)
        for output in outputs:
            if output.finished:
                self.cancel(output.request_id)
        return outputs

    def _account(self, step: Step, seconds: float) -> None:
        self.costs.observe(StepWork.of(step), seconds)
        self.speculator.note_step(seconds)
        sequences = len(step.decodes) + len(step.spans)
        self._busy_s += seconds
        self._sequences += sequences
        self._batch_sizes[1 << (sequences - 1).bit_length()] += 1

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
        self.worker_info.capacity.check(request)
        size, sampling = self.worker_info.vocabulary, request.sampling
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
