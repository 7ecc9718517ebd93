"""The interface through which a trainer's routes reach the workers of one model."""

from collections.abc import Sequence
from typing import Protocol

from ....configs.settings import ModelSettings
from ....workers.common.protocol.control import ControlState, PauseMode, TensorInfo, TransferGroup
from ....workers.common.protocol.errors import InvalidRequest
from ...frontend.model import GeneratingModel


class Control(Protocol):
    """What the routes ask of a model's dispatcher. A change returns once it is complete."""

    model: ModelSettings
    state: ControlState  # the latest that this router knows

    @property
    def has_workers(self) -> bool: ...

    async def latest(self) -> ControlState: ...

    async def pause(self, mode: PauseMode) -> None: ...

    async def resume(self) -> None: ...

    async def sleep(self, level: int, mode: PauseMode) -> None: ...

    async def wake_up(self, parts: Sequence[str]) -> None: ...

    async def abort(self, client_ids: Sequence[str] | None) -> int: ...

    async def update_weights(self, folder: str, name: str) -> None: ...

    async def join_trainer(self, group: TransferGroup) -> None: ...

    async def start_transfer(self) -> None: ...

    async def receive_tensors(self, tensors: Sequence[TensorInfo]) -> None: ...

    async def finish_transfer(self, name: str) -> None: ...


def control_of(model: GeneratingModel) -> Control:
    """Return the control of a model's workers. An engine in the caller's process has none."""
    control = getattr(model.workers, "control", None)
    if control is None:
        raise InvalidRequest(f"The model {model.name!r} has no workers that could be controlled.")
    return control
