"""Rank 0's runner, which has every follower run each step on its own slice of the model.

Without pipeline stages, all ranks gather the same logits and so sample the same tokens. Each can
therefore feed those tokens to its next step without hearing from rank 0.
"""

from collections import deque
from functools import reduce
from operator import or_
from threading import get_ident
from typing import NamedTuple

from msgspec.structs import replace

from ..common.protocol.requests import Request
from ..engine.runner import PendingStep, Runner
from ..engine.step import Constraints, DecodeRows, HeadDrafts, SamplerParams, Step, StepResult
from ..models.stages import StageDecoder
from ..runner.runner import ModelRunner, RequestResources, StepFuture
from .commands import ConstrainStep, PackedAdapter, PackedTensor, RunHead, ScorePrompts, SubmitStep
from .group import Leader
from .stage import StageRunner


class LeaderRunner:
    """A `Runner` that sends each call to the followers before it runs rank 0's own part."""

    def __init__(self, local: ModelRunner, index: int, leader: Leader) -> None:
        self.local = local
        self.index = index  # 0 for the model, and 1 for a draft model
        self.leader = leader
        self.asynchronous = local.asynchronous
        # The ranks that hold the same layers as rank 0. No others have a draft model.
        exchange = local.decoder.exchange
        self.first_stage = range(exchange.rank.size if exchange else 1)
        # The parameters of the last step that had rows, or of one such step for each stage.
        self._recent_params: deque[dict[int, SamplerParams]] = deque(
            maxlen=leader.size // len(self.first_stage)
        )
        # What the followers remember, by `id`. Holding the objects keeps their ids from reuse.
        self._sent_params: dict[int, SamplerParams] = {}
        self._pinned_thread = get_ident()

    def prepare(self, request: Request) -> RequestResources:
        return self.local.prepare(request)

    def resident_adapters(self) -> frozenset[bytes]:
        return self.local.resident_adapters()

    def forget_images(self) -> None:
        self.local.forget_images()  # The followers keep no features beyond a step.

    def submit(self, step: Step) -> PendingStep:
        if self._pinned_thread != get_ident():
            self._pinned_thread = get_ident()
            self.leader.placement.pin()
        try:
            return self._launch(step, self._command_for(step))
        finally:
            self.leader.check()  # This names the lost rank. The exchange knows only that it broke.

    def constrain(self, constraints: Constraints) -> None:
        self.leader.send(ConstrainStep(self.index, constraints), self.first_stage)
        self.local.constrain(constraints)

    def draft(self, rows: DecodeRows | None) -> HeadDrafts:
        self.leader.send(RunHead(rows), self.first_stage)
        try:
            return self.local.draft(rows)
        finally:
            self.leader.check()

    def _launch(self, step: Step, command: SubmitStep) -> PendingStep:
        self.leader.send(command, self.first_stage)
        return _GroupStepFuture(self, self.local.submit(step))

    def _command_for(self, step: Step) -> SubmitStep:
        local = self.local
        decodes = step.decodes
        keys = list(map(id, decodes.params))
        new_params, stale_params = {}, []
        if keys:
            self._recent_params.append(dict(zip(keys, decodes.params, strict=True)))
            params = reduce(or_, self._recent_params)
            new_params = {key: params[key] for key in params.keys() - self._sent_params.keys()}
            stale_params = list(self._sent_params.keys() - params.keys())
            self._sent_params = params
        adapters = []
        if local.adapters:
            digests = [*decodes.adapters, *[chunk.adapter for chunk in step.chunks]]
            adapters = [PackedAdapter.of(adapter) for adapter in local.adapters.absent(digests)]
        features = []
        if local.images and len(self.first_stage) > 1:
            images = {rows.image for chunk in step.chunks for rows in chunk.images}
            features = [(key, PackedTensor.of(local.images.held[key])) for key in images]
        without_params = replace(step, decodes=replace(decodes, params=()))
        return SubmitStep(
            self.index, without_params, keys, new_params, stale_params, adapters, features
        )


class PipelineRunner(LeaderRunner):
    """The `Runner` of a pipeline, whose first stage has rank 0.

    `submit` returns once that stage has the step, so further steps can follow it through. Their
    results must be read in order, and no step may carry tokens from another.
    """

    def __init__(self, local: ModelRunner, index: int, leader: Leader) -> None:
        super().__init__(local, index, leader)
        self._stage = StageRunner(local, leader)
        self._later_stages = range(len(self.first_stage), leader.size)
        self._last_stage = self._later_stages[-len(self.first_stage) :]

    def draft(self, rows: DecodeRows | None) -> HeadDrafts:
        """Ask the last stage, which has the head. No step may be in flight."""
        self.leader.send(RunHead(rows), self._last_stage)
        return self.leader.next_report(HeadDrafts)

    def _launch(self, step: Step, command: SubmitStep) -> PendingStep:
        self.leader.send(command, self.first_stage)
        self.leader.send(replace(command, image_features=[]), self._later_stages)
        self._stage.run(step)
        return _PipelineStepFuture(self.leader)


def leader_runner(local: ModelRunner, index: int, leader: Leader) -> Runner:
    """Return what runs a model's steps on all the ranks that hold a part of it."""
    if isinstance(local.decoder, StageDecoder):
        return PipelineRunner(local, index, leader)
    return LeaderRunner(local, index, leader) if local.decoder.exchange else local


class _PipelineStepFuture:
    """A step on its way through the stages."""

    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._result: StepResult | None = None

    def result(self) -> StepResult:
        self._result = self._result or self._leader.next_report(StepResult)
        return self._result


class _GroupStepFuture(NamedTuple):
    """A step in flight on all ranks."""

    runner: LeaderRunner
    local: StepFuture

    def drafts(self) -> list[list[int]]:
        return self.local.drafts()

    def result(self) -> StepResult:
        if self.local.scorers:  # The logits of the prompt's tokens have yet to be gathered.
            self.runner.leader.send(ScorePrompts(self.runner.index), self.runner.first_stage)
        result = self.local.result()
        self.runner.leader.check()
        return result
