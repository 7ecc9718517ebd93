"""Rank 0's runner, which has every follower run each step on its own slice of the model.

All ranks gather the same logits and so sample the same tokens. Each can therefore feed those
tokens to its next step without hearing from rank 0.
"""

from threading import get_ident
from typing import NamedTuple

from msgspec.structs import replace

from ..common.protocol.requests import Request
from ..engine.step import Constraints, SamplerParams, Step, StepResult
from ..runner.runner import ModelRunner, RequestResources, StepFuture
from .commands import ConstrainStep, PackedAdapter, PackedTensor, ScorePrompts, SubmitStep
from .group import Leader


class LeaderRunner:
    """A `Runner` that sends each call to the followers before it runs rank 0's own part."""

    def __init__(self, local: ModelRunner, index: int, leader: Leader) -> None:
        self.local = local
        self.index = index  # 0 for the model, and 1 for a draft model
        self.leader = leader
        self.asynchronous = local.asynchronous
        # What the followers remember, by `id`. Holding the objects keeps their ids from reuse.
        self._sent_params: dict[int, SamplerParams] = {}
        self._pinned_thread = get_ident()

    def prepare(self, request: Request) -> RequestResources:
        return self.local.prepare(request)

    def resident_adapters(self) -> frozenset[bytes]:
        return self.local.resident_adapters()

    def forget_images(self) -> None:
        self.local.forget_images()  # The followers keep no features beyond a step.

    def submit(self, step: Step) -> "_GroupStepFuture":
        if self._pinned_thread != get_ident():
            self._pinned_thread = get_ident()
            self.leader.placement.pin()
        self.leader.send(self._command_for(step))
        try:
            return _GroupStepFuture(self, self.local.submit(step))
        finally:
            self.leader.check()  # This names the lost rank. The exchange knows only that it broke.

    def constrain(self, constraints: Constraints) -> None:
        self.leader.send(ConstrainStep(self.index, constraints))
        self.local.constrain(constraints)

    def _command_for(self, step: Step) -> SubmitStep:
        local = self.local
        decodes = step.decodes
        keys = list(map(id, decodes.params))
        new_params = {}
        if keys:
            params = dict(zip(keys, decodes.params, strict=True))
            new_params = {key: params[key] for key in params.keys() - self._sent_params.keys()}
            self._sent_params = params
        adapters = []
        if local.adapters:
            digests = [*decodes.adapters, *[chunk.adapter for chunk in step.chunks]]
            adapters = [PackedAdapter.of(adapter) for adapter in local.adapters.absent(digests)]
        features = []
        if local.images:
            images = {rows.image for chunk in step.chunks for rows in chunk.images}
            features = [(key, PackedTensor.of(local.images.held[key])) for key in images]
        without_params = replace(step, decodes=replace(decodes, params=()))
        return SubmitStep(self.index, without_params, keys, new_params, adapters, features)


class _GroupStepFuture(NamedTuple):
    """A step in flight on all ranks."""

    runner: LeaderRunner
    local: StepFuture

    def result(self) -> StepResult:
        if self.local.scorers:  # The logits of the prompt's tokens have yet to be gathered.
            self.runner.leader.send(ScorePrompts(self.runner.index))
        result = self.local.result()
        self.runner.leader.check()
        return result
