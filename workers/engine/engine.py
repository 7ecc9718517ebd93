"""Continuous batching. Each step of the engine is scheduled, submitted and committed."""

from collections import Counter, deque
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ..cache.tiers.tiers import Tiers
from ..common.protocol.errors import InvalidRequest, RequestError
from ..common.protocol.events import Load, Stats
from ..common.protocol.outputs import Output
from ..common.protocol.requests import Adapter, Request
from ..common.protocol.worker_info import WorkerInfo
from .drafting.speculator import Speculator
from .in_flight import InFlightBatch
from .runner import ImageFeatures, PendingStep, Runner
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

_IDLE_ENCODING_S = 0.01  # how long images are encoded at a time when there is no step to run


class _SubmittedStep(NamedTuple):
    batch: InFlightBatch
    pending: PendingStep
    submitted_at_s: float


class Engine:
    """Turns requests into outputs, one step at a time.

    A caller repeats `schedule`, `submit` and `commit`, and may add or cancel requests between any
    two of them. On a GPU, `commit` usually returns the step before the one just submitted, so the
    device never waits for the host.

    `prepare` may run on any thread. All other methods must be called from one thread.
    """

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
        adapter_vocabulary: Callable[[Adapter], tuple[Vocabulary, GrammarCompiler]] | None = None,
        greedy_only: bool = False,
        admission: AdmissionPolicy = shortest_first,
    ) -> None:
        self.worker_info = worker_info
        self.runner = runner
        self.costs = costs
        self.speculator = speculator
        self.vocabulary = vocabulary
        self.compile_grammar = compile_grammar
        self.scheduler = self._make_scheduler(max_adapters, admission)
        self._adapter_vocabulary = adapter_vocabulary
        self._greedy_only = greedy_only

        self._unfinished: dict[str, SequenceGroup] = {}  # by request id
        self._states: dict[SequenceGroup, RequestState] = {}
        # Requests that ended during this step. The plan may name them, so they keep their blocks.
        self._ended: list[SequenceGroup] = []

        self._plan: StepPlan | None = None  # set from `schedule` to the end of `commit`
        self._in_flight: deque[_SubmittedStep] = deque()  # not yet committed, oldest first
        self._last_tokens = np.zeros(0, np.int32)  # of the last step, when none is in flight
        self._last_result_at_s = 0.0
        self._slack_s = 0.0  # how long the host waited for that result
        self._encoding_credit_s = 0.0

        self._batch_sizes: Counter[int] = Counter()
        self._sequences_stepped = 0
        self._busy_s = 0.0

    @property
    def idle(self) -> bool:
        return not self._unfinished and not self._in_flight

    @property
    def asynchronous(self) -> bool:
        """Whether `submit` returns before the step is computed. On the CPU it does not."""
        return self.runner.asynchronous

    @property
    def tiers(self) -> Tiers:
        return self.scheduler.tiers

    @property
    def stats(self) -> Stats:
        batch_sizes = dict(self._batch_sizes)
        return Stats(
            steps=sum(batch_sizes.values()),
            sequences=self._sequences_stepped,
            batch_sizes=batch_sizes,
            busy_s=self._busy_s,
            drafts=self.speculator.counts.drafted,
            accepted_drafts=self.speculator.counts.accepted,
            drafters=self.speculator.counts.by_drafter(),
            preemptions=self.scheduler.preemptions,
            evictions=self.scheduler.pool.evictions,
            tiers=self.tiers.stats,
        )

    def load(self) -> Load:
        """Return the queued and running work, as routers are told of it."""
        return self.scheduler.load(self.costs.rates, self.runner.resident_adapters())

    def prepare(self, request: Request) -> RequestState:
        """Do all the slow and fallible work for a request. Raises `InvalidRequest`."""
        vocabulary, compile_grammar = self.vocabulary, self.compile_grammar
        if request.adapter and request.adapter.own_tokenizer and self._adapter_vocabulary:
            vocabulary, compile_grammar = self._adapter_vocabulary(request.adapter)
        self._validate(request, vocabulary.size)
        hasher = self.worker_info.identity.hasher(request)
        seq_group = SequenceGroup(request, hasher, self.runner.prepare(request))
        if request.beams:
            return BeamSearch(seq_group, vocabulary, request.beams)
        grammar = compile_grammar(request.grammar) if request.grammar else None
        return ParallelSampling(seq_group, vocabulary, grammar)

    def add(self, state: RequestState) -> None:
        """Queue a prepared request, in place of any unfinished one with the same id."""
        self.cancel(state.request.id)  # a router may retry here before its cancellation arrives
        self._unfinished[state.request.id] = state.seq_group
        self._states[state.seq_group] = state
        self.scheduler.add(state.seq_group)

    def cancel(self, request_id: str) -> None:
        """End a request, which then gets no more outputs. An unknown id is ignored."""
        seq_group = self._unfinished.pop(request_id, None)
        if seq_group is None:
            return
        self._states[seq_group].close()
        self.scheduler.stop_decoding(seq_group)
        self._ended.append(seq_group)
        if self._plan is None:
            self._release_ended()

    def step(self) -> list[Output]:
        """Run one whole step, for a caller that has nothing to do in between."""
        self.schedule()
        self.submit()
        return self.commit()

    def schedule(self) -> None:
        """Plan the next step. The plan is empty if it has to wait for a step in flight."""
        if self._can_schedule():
            self._plan = self.scheduler.schedule(self.costs.rates)
        else:
            self._plan = StepPlan(budget=0)

    def submit(self) -> None:
        """Add drafts to the plan and hand the step to the runner, unless it is empty."""
        plan, speculator = self._plan, self.speculator
        assert plan is not None, "schedule comes first"
        if not plan.sequences and not (plan.decodes and self.scheduler.decoding):
            return
        drafting = self._should_draft()
        plan.drafts_overlap = self._head_drafts_in_step()
        if drafting:
            plan.drafts = speculator.draft(self.scheduler, plan, self._states)
        if plan.drafts_overlap and self.scheduler.decoding:
            speculator.draft_unseen(self.scheduler, plan)
        batch = InFlightBatch(self.scheduler, plan, self._states, self._input_tokens())
        submitted_at_s = perf_counter()
        pending = self.tiers.submit_step(self.runner.submit, batch.step)
        self._in_flight.append(_SubmittedStep(batch, pending, submitted_at_s))
        if drafting and plan.decodes and self.asynchronous:
            # Overlap hides the host's work only in time that the host would spend waiting.
            speculator.note_wait(min(perf_counter() - self._last_result_at_s, self._slack_s))
        if plan.sequences:
            speculator.note_prompts(plan.sequences)

    def commit(self) -> list[Output]:
        """Wait for the oldest step in flight, and return its outputs.

        A step that was just submitted to an idle device is left in flight if the next step can be
        scheduled without its result. There are no outputs then.
        """
        plan, in_flight = self._plan, self._in_flight
        assert plan is not None, "schedule comes first"
        had_steps = bool(in_flight)
        newest = in_flight[-1] if in_flight and not in_flight[-1].batch.advanced else None
        outputs = self._commit_ready(newest.batch if newest else None) if had_steps else []

        if plan.needs_images:
            step_s = perf_counter() - newest.submitted_at_s if newest else None
            outputs += self._encode_images(plan.needs_images, step_s)
        elif not (had_steps or self._ended):
            self.tiers.wait()  # nothing can run until a load ends or a message arrives
        self._plan = None
        self._release_ended()
        return outputs

    def _make_scheduler(self, max_adapters: int, admission: AdmissionPolicy) -> Scheduler:
        return Scheduler(self.worker_info.capacity, max_adapters, admission)

    def _input_tokens(self) -> np.ndarray | None:
        """Return the tokens from which the rows take their inputs, or None if they are unknown."""
        return None if self._in_flight else self._last_tokens

    def _commit_ready(self, submitted: InFlightBatch | None) -> list[Output]:
        """Advance any step that was just submitted, and commit the oldest one if it is due."""
        has_older = self._in_flight[0].batch.advanced
        outputs = self._commit_oldest() if has_older else []
        if submitted:
            self._advance(submitted)
            if not has_older and not self._can_schedule():
                outputs = self._commit_oldest()
        return outputs

    def _can_schedule(self) -> bool:
        """Return whether the next step can be planned without the result of one in flight."""
        if not self._in_flight:
            return True
        if not self.asynchronous or not self._in_flight[-1].batch.predictable:
            return False
        waits_to_draft = self.scheduler.decoding and self.speculator.worth_waiting
        return not waits_to_draft

    def _head_drafts_in_step(self) -> bool:
        return self.asynchronous and self.speculator.has_head

    def _should_draft(self) -> bool:
        if self._in_flight:
            return False  # drafts follow a sequence's last token, which is still on the device
        return self.speculator.worth_waiting if self.asynchronous else self.speculator.enabled

    def _advance(self, batch: InFlightBatch) -> None:
        """Advance a step once all earlier ones are committed, so its input tokens are known."""
        if batch.step.decodes.constraints is None:
            self.runner.constrain(batch.constraints(self._in_flight[-1].pending))
        batch.advance()

    def _commit_oldest(self) -> list[Output]:
        batch, pending, submitted_at_s = self._in_flight[0]
        asked_at_s = perf_counter()
        result = pending.result()
        started_at_s = max(submitted_at_s, self._last_result_at_s)
        self._last_result_at_s = perf_counter()
        self._slack_s = self._last_result_at_s - asked_at_s
        self._record_step(batch.step, self._last_result_at_s - started_at_s)
        self._in_flight.popleft()
        self._last_tokens = np.frombuffer(result.last_tokens, np.int32)
        outputs = batch.commit(result, self.speculator)
        for request_id in batch.finished_ids:
            self.cancel(request_id)
        return outputs

    def _record_step(self, step: Step, seconds: float) -> None:
        head_s = self._in_flight[0].batch.head_s  # an estimate, so it is trusted only so far
        self.costs.observe(StepWork.of(step), max(seconds - head_s, seconds / 2))
        self.speculator.note_step(seconds)
        sequences = len(step.decodes) + len(step.chunks)
        self._busy_s += seconds
        self._sequences_stepped += sequences
        next_power_of_two = 1 << (sequences - 1).bit_length()
        self._batch_sizes[next_power_of_two] += 1

    def _encode_images(self, seq_group: SequenceGroup, step_s: float | None) -> list[Output]:
        """Encode part of a waiting request's images. Return its last output if one is bad."""
        try:
            if seq_group.images and seq_group not in self._ended:
                self._encode_within_budget(seq_group.images, step_s)
        except RequestError as error:
            self.cancel(seq_group.request.id)
            return [Output(seq_group.request.id, finished=True, error=error)]
        return []

    def _encode_within_budget(self, images: ImageFeatures, step_s: float | None) -> None:
        """Give the image encoder as much time as the step took, so neither starves the other."""
        if step_s is None:
            self._encoding_credit_s = _IDLE_ENCODING_S
        else:
            self._encoding_credit_s = min(self._encoding_credit_s, 0) + step_s
        has_more = True
        while has_more and self._encoding_credit_s > 0:
            started_at_s = perf_counter()
            has_more = images.encode()
            self._encoding_credit_s -= perf_counter() - started_at_s

    def _release_ended(self) -> None:
        for seq_group in self._ended:
            del self._states[seq_group]
            self.speculator.forget(seq_group)
            self.scheduler.remove(seq_group)
        self._ended.clear()

    def _validate(self, request: Request, size: int) -> None:
        self.worker_info.capacity.check(request)
        sampling = request.sampling
        ids_by_field = {
            "prompt": request.prompt,
            "prediction": request.prediction,
            "logit_bias": sampling.logit_bias,
            "stop_token_ids": request.stops.token_ids,
        }
        for name, ids in ids_by_field.items():
            if ids and not 0 <= min(ids) <= max(ids) < size:
                raise InvalidRequest(f"{name} holds a token id outside 0 to {size - 1}.", name)
        if self._greedy_only and not request.beams and any(sampling.temperatures):
            raise InvalidRequest(
                f"temperature is {max(sampling.temperatures)}, but this model is served with the "
                "greedy strategy, which accepts only 0.",
                "temperature",
            )
