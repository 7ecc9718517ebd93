"""What a trainer has asked of a model's workers: to pause, to sleep, or to use other weights.

Routers agree on one `ControlState` for each model and send it to every worker, including those that
start later. A worker then moves to that state from whichever state it has.
"""

from dataclasses import dataclass
from typing import Literal

from .worker_info import WorkerInfo

# What becomes of running requests: they end now, they finish first, or they continue afterwards.
PauseMode = Literal["abort", "wait", "keep"]
SLEEP_PARTS = ("weights", "kv_cache")  # what sleep frees, by the names of vLLM's tags


@dataclass(frozen=True, slots=True)
class Weights:
    """One update's weights."""

    id: str  # unique; it also names the server's own copy of the files
    folder: str = ""  # where the trainer saved them; empty if they came as tensors
    digest: str = ""  # of the files; empty until the workers have read them
    name: str = ""  # the trainer's `weight_version`, if it gave one


@dataclass(frozen=True, slots=True)
class ControlState:
    """The state in which all of a model's workers should be. Routers store it."""

    source: str  # the model and revision in the config; other models' workers ignore the state
    serial: int = 0  # each change adds one
    weights: Weights | None = None  # None for those in the config
    paused: bool = False
    mode: PauseMode = "wait"  # of the last pause or sleep
    sleep_level: int = 0
    asleep: tuple[str, ...] = ()  # the parts that have yet to be woken

    @property
    def holds_requests(self) -> bool:
        return self.paused or bool(self.asleep)

    @property
    def weights_id(self) -> str:
        return self.weights.id if self.weights else ""


@dataclass(frozen=True, slots=True)
class ControlStatus:
    """How far a worker has come. It starts no request until it has reached `state`."""

    state: ControlState
    worker_info: WorkerInfo  # describes the weights that make every later output
    settled: bool = True  # whether it has reached the state, or has failed to
    error: str | None = None


@dataclass(frozen=True, slots=True)
class TransferGroup:
    """Where a trainer waits to send tensors, as in vLLM's `init_info`."""

    backend: Literal["nccl", "gloo"]
    master_address: str
    master_port: int
    rank: int
    world_size: int
    packed: bool
    packed_bytes: int  # a packed broadcast ends with the tensor that takes it past this size


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """One tensor that a trainer is about to send."""

    name: str
    dtype: str
    shape: tuple[int, ...]


def source_of(model: str, revision: str | None) -> str:
    """Return a model's `ControlState.source`."""
    return f"{model}@{revision or ''}"
