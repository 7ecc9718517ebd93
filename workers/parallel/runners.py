"""Every rank runs each step on its own slice. Rank 0's runner tells the others what to call.

All ranks gather the same logits and so sample the same tokens, which lets each feed them to its
next step without hearing from rank 0.
"""

from collections.abc import Sequence
from threading import get_ident
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch import Tensor

from ..common.protocol.requests import Request
from ..engine.step import Constraints, ImageKey, SamplerParams, Step, StepResult
from ..models.lora import AdapterWeights
from ..runner.runner import ModelRunner, RequestResources, StepFuture
from .group import Leader


class Call(NamedTuple):
    """Of a method of `FollowerRunner`."""

    runner: int  # 0 for the model's, and 1 for a draft model's
    method: str
    arguments: tuple[Any, ...]


class _Parcel(NamedTuple):
    """A step, with what it names that the followers lack."""

    step: Step  # without the parameters of its decodes, which seldom change
    param_keys: list[int]
    new_params: dict[int, SamplerParams]
    adapters: Sequence[AdapterWeights]
    features: dict[ImageKey, Tensor]


class LeaderRunner:
    def __init__(self, own: ModelRunner, number: int, leader: Leader) -> None:
        self.own, self.leader, self._number = own, leader, number
        self.asynchronous = own.asynchronous
        self._params: dict[int, SamplerParams] = {}  # by `id`, as the followers have them
        self._pinned_thread = get_ident()

    def prepare(self, request: Request) -> RequestResources:
        return self.own.prepare(request)

    def resident_adapters(self) -> frozenset[bytes]:
        return self.own.resident_adapters()

    def forget_images(self) -> None:
        self.own.forget_images()

    def submit(self, step: Step) -> "_Future":
        if self._pinned_thread != get_ident():
            self._pinned_thread = get_ident()
            self.leader.seat.pin()
        self.tell("submit", self._parcel(step))
        try:
            return _Future(self, self.own.submit(step))
        finally:
            self.leader.check()  # names the cause, where the exchange knows only that it broke

    def constrain(self, constraints: Constraints) -> None:
        self.tell("constrain", constraints)
        self.own.constrain(constraints)

    def tell(self, method: str, *arguments: object) -> None:
        self.leader.from_leader(Call(self._number, method, arguments))

    def _parcel(self, step: Step) -> _Parcel:
        own, decodes = self.own, step.decodes
        keys = list(map(id, decodes.params))
        new = {}
        if keys:
            known, self._params = self._params, dict(zip(keys, decodes.params, strict=True))
            new = {key: self._params[key] for key in self._params.keys() - known.keys()}
        adapters, features = [], {}
        if own.adapters:
            adapters = own.adapters.absent([*decodes.adapters, *[s.adapter for s in step.spans]])
        if own.images:
            named = {rows.image for span in step.spans for rows in span.images}
            features = {key: own.images.held[key].cpu() for key in named}
        lean = replace(step, decodes=replace(decodes, params=()))
        return _Parcel(lean, keys, new, adapters, features)


class _Future(NamedTuple):
    runner: LeaderRunner
    own: StepFuture

    def result(self) -> StepResult:
        if self.own.scorers:  # their logits have yet to be gathered
            self.runner.tell("score")
        result = self.own.result()
        self.runner.leader.check()
        return result


class FollowerRunner:
    def __init__(self, own: ModelRunner) -> None:
        self._own = own
        self._params: dict[int, SamplerParams] = {}

    def submit(self, parcel: _Parcel) -> None:
        own, step = self._own, parcel.step
        if parcel.param_keys:
            known = self._params | parcel.new_params
            params = [known[key] for key in parcel.param_keys]
            self._params = dict(zip(parcel.param_keys, params, strict=True))
            step = replace(step, decodes=replace(step.decodes, params=params))
        if own.adapters:
            own.adapters.receive(parcel.adapters)
        if own.images:
            own.images.held.update(parcel.features)
        self._last = own.submit(step)

    def constrain(self, constraints: Constraints) -> None:
        self._own.constrain(constraints)

    def score(self) -> None:
        self._last.result()
