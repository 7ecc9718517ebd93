"""The commands that rank 0 sends to its followers, and what a follower does for each.

A follower runs commands one at a time, in the order in which they were sent. They are sent from
the engine's thread, so every rank sees them at the same point between steps. A new operation is
one direct subclass of `RankCommand`. With a `run` method, that class is an `EngineCommand` too.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace

from ..cache.tiers.copying import Copy
from ..engine.step import Constraints, DecodeRows, ImageKey, SamplerParams, Step
from ..models.lora import AdapterWeights
from ..models.stages import StageDecoder
from ..runner.page_copier import PageCopier, make_page_copier
from ..runner.runner import ModelRunner, StepFuture
from .group import Follower
from .stage import StageRunner

PageSlices = Sequence[memoryview]
"""One rank's slice of each page. They travel apart, as MessagePack limits a value to 4 GiB."""


@dataclass
class FollowerRunner:
    """A follower's runner of one model, with what it remembers from one command to the next."""

    local: ModelRunner
    stage: StageRunner | None = None  # if the model runs in a pipeline
    params: dict[int, SamplerParams] = field(default_factory=dict)  # of recent decoding rows
    last_step: StepFuture | None = None


class FollowerState:
    """What commands act on in a follower's process."""

    runners: list[FollowerRunner]  # the model's, then that of any draft model
    copier: PageCopier
    weights: Any  # the `RankWeights` of the model's runner, which a higher layer defines

    def __init__(self, group: Follower) -> None:
        self.group = group
        self._reply_thread = ThreadPoolExecutor(1, "pages")

    def set_runners(self, runners: Sequence[ModelRunner]) -> None:
        self.runners = [FollowerRunner(runner) for runner in runners]
        self.copier = local_copier(runners[0])
        if isinstance(runners[0].decoder, StageDecoder):
            self.runners[0].stage = StageRunner(runners[0], self.group)
            self.group.read_ahead()

    def reply_when_copied(self, copy: Copy, slices: PageSlices = ()) -> None:
        """Send `slices` to the leader once `copy` is done. Later commands run meanwhile."""

        def copied() -> PageSlices:
            copy.wait()
            return slices

        self.reply_with(copied)

    def reply_with(self, wait_for_value: Callable[[], object]) -> None:
        """Send a function's result to the leader, after all earlier replies."""

        def reply() -> None:
            try:
                self.group.gather(wait_for_value(), Any)
            except Exception as error:
                self.group.fail(error)

        self._reply_thread.submit(reply)


def local_copier(runner: ModelRunner) -> PageCopier:
    """Return a copier of this rank's slice of the KV cache and of any recurrent state."""
    states = runner.states.slots if runner.states else None
    return make_page_copier(runner.cache, states, runner.capacity)


class PackedTensor(Struct):
    """A tensor of any dtype as plain values, bit for bit."""

    dtype: str
    shape: list[int]
    data: bytearray

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        raw = tensor.cpu().contiguous().view(torch.uint8).numpy()
        return cls(str(tensor.dtype).removeprefix("torch."), list(tensor.shape), bytearray(raw))

    def unpack(self) -> torch.Tensor:
        return torch.frombuffer(self.data, dtype=getattr(torch, self.dtype)).view(self.shape)


class PackedAdapter(Struct):
    """A LoRA adapter's weights. Only rank 0 reads an adapter's files."""

    digest: bytes
    factors: list[tuple[tuple[int, str], PackedTensor, PackedTensor]]  # (layer, module), down, up

    @classmethod
    def of(cls, adapter: AdapterWeights) -> Self:
        factors = [
            (module, PackedTensor.of(down), PackedTensor.of(up))
            for module, (down, up) in adapter.factors.items()
        ]
        return cls(adapter.digest, factors)

    def unpack(self) -> AdapterWeights:
        factors = {module: (down.unpack(), up.unpack()) for module, down, up in self.factors}
        return AdapterWeights(self.digest, factors)


class RankCommand(Struct, tag=True):
    """One operation on every follower. A subclass holds the arguments as its fields."""

    def run_on_follower(self, state: FollowerState) -> None:
        """Carry out the command. An exception ends the whole worker."""
        raise NotImplementedError


class SubmitStep(RankCommand):
    """Runs a step. It brings what the step names and the followers lack.

    The sampler parameters of the decoding rows seldom change, so `step` comes without them.
    `param_keys` names each row's, and `new_params` has those that the followers lack.
    """

    runner: int  # 0 for the model, and 1 for a draft model
    step: Step
    param_keys: list[int]
    new_params: dict[int, SamplerParams]
    stale_params: list[int]  # the keys that the followers should forget
    adapters: list[PackedAdapter]
    image_features: list[tuple[ImageKey, PackedTensor]]

    def run_on_follower(self, state: FollowerState) -> None:
        runner = state.runners[self.runner]
        step = self.step
        if self.param_keys:
            runner.params |= self.new_params
            for key in self.stale_params:
                del runner.params[key]
            params = [runner.params[key] for key in self.param_keys]
            step = replace(step, decodes=replace(step.decodes, params=params))
        # The runner refers to these only weakly, so the locals keep them until it has used them.
        adapters = [packed.unpack() for packed in self.adapters]
        features = {key: packed.unpack() for key, packed in self.image_features}
        if runner.local.adapters:
            runner.local.adapters.receive(adapters)
        if runner.local.images:
            runner.local.images.held.update(features)
        if runner.stage:
            runner.stage.run(step)
        else:
            runner.last_step = runner.local.submit(step)


class ConstrainStep(RankCommand):
    """Brings the grammar masks and histories that the last step needs before it can sample."""

    runner: int
    constraints: Constraints

    def run_on_follower(self, state: FollowerState) -> None:
        state.runners[self.runner].local.constrain(self.constraints)


class RunHead(RankCommand):
    """Has the model's head make one more draft, for new `rows` or else for the last ones."""

    rows: DecodeRows | None

    def run_on_follower(self, state: FollowerState) -> None:
        runner = state.runners[0]
        (runner.stage or runner.local).draft(self.rows)


class ScorePrompts(RankCommand):
    """Computes the last step's prompt logprobs, whose logits all ranks gather together."""

    runner: int

    def run_on_follower(self, state: FollowerState) -> None:
        last_step = state.runners[self.runner].last_step
        assert last_step, "a step was submitted"
        last_step.result()


class SavePages(RankCommand):
    """Reads blocks off the device. The reply is the follower's slice of each."""

    kind: int
    blocks: Sequence[int]
    held: bool  # as in `Copier.save`

    def run_on_follower(self, state: FollowerState) -> None:
        memory = state.copier.allocate(self.kind, len(self.blocks))
        copy = state.copier.save(self.kind, self.blocks, memory, range(len(memory)), self.held)
        state.reply_when_copied(copy, [row.data for row in memory])


class LoadPages(RankCommand):
    """Writes the follower's slices into blocks on the device. The reply is empty."""

    kind: int
    blocks: Sequence[int]
    slices: PageSlices

    def run_on_follower(self, state: FollowerState) -> None:
        memory = np.empty((len(self.slices), state.copier.page_bytes[self.kind]), np.uint8)
        for row, data in zip(memory, self.slices, strict=True):
            row[:] = np.frombuffer(data, np.uint8)
        copy = state.copier.load(self.kind, self.blocks, memory, range(len(memory)))
        state.reply_when_copied(copy)
