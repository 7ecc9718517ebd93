"""Replaces a running engine's weights on every rank, and frees its memory while it sleeps.

New weights are first *staged*: loaded on another thread, usually beside the old ones while the
engine serves. All that can fail does so then. The *switch* only exchanges references.
"""

import gc
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ..cache.tiers.copying import Copier
from ..common.protocol.control import Weights
from ..engine.engine import Engine
from ..models.checkpoint import Checkpoint, ModelError
from ..models.decoder import Decoder
from ..models.generic.spec import GenericSpec
from ..models.loading.updates import keep_copy, with_weights
from ..parallel.commands import FollowerState, RankCommand
from ..parallel.group import Leader
from ..parallel.page_copier import LeaderPageCopier
from ..runner.adapters import Adapters
from ..runner.images import HeldFeatures
from ..runner.runner import ModelRunner
from .offload import Offload

Outcome = tuple[str, str]  # of a rank's work in the background: its result, and any error


class ModelParts(NamedTuple):
    """All of a runner that holds weights."""

    decoder: Decoder
    adapters: Adapters | None
    images: HeldFeatures | None


@dataclass(frozen=True)
class _Staged:
    checkpoint: Checkpoint
    parts: ModelParts


class RankWeights:
    """The weights and caches of one rank, and any weights that are staged to replace its own.

    `runners` are those of the model and of any draft model, whose weights are never replaced.
    """

    def __init__(
        self,
        runners: Sequence[ModelRunner],
        checkpoint: Checkpoint,
        load: Callable[[Checkpoint], ModelParts],
    ) -> None:
        self.checkpoint = checkpoint  # where the present weights can be read
        self.kernels = runners[0].decoder.kernels
        self.on_gpu = self.kernels.name == "cuda"
        # A GPU's cache leaves no room for a second model. Transformers changes torch's default
        # dtype while it loads, which would change a step that ran meanwhile.
        self.loads_alone = self.on_gpu or isinstance(runners[0].decoder.model, GenericSpec)
        self._original = checkpoint
        self._runners = runners
        self._load = load
        self._staged: dict[str, Future[_Staged]] = {}  # by update id; "" is the original
        self._offloads: dict[tuple[str, int], Offload] = {}  # by part and runner, on a GPU
        self._loader = ThreadPoolExecutor(1, "weights")
        self._start(lambda: "")

    def stage(self, weights: Weights | None, copies: str) -> None:
        """Start to load an update, or the original weights, in place of any staged ones."""
        key = weights.id if weights else ""
        if key not in self._staged:
            self._staged = {key: self._loader.submit(self._read, weights, Path(copies))}
        staging = self._staged[key]
        self._start(lambda: staging.result().checkpoint.version.weights)

    def discard(self, copy: str | None) -> None:
        """Drop any staged weights, and delete the folder `copy` once nothing is writing it."""
        self._staged = {}
        if copy:
            self._loader.submit(shutil.rmtree, copy, ignore_errors=True)

    def switch(self) -> None:
        """Use the staged weights. No step may be scheduled or in flight."""
        _, staging = self._staged.popitem()
        staged = staging.result()
        self._drop_weights()
        self.checkpoint = staged.checkpoint
        runner = self._runners[0]
        runner.decoder, runner.adapters, runner.images = staged.parts
        _forget_recordings(runner)

    def free(self, parts: Sequence[str], drops_weights: bool) -> None:
        """Free the memory of these `SLEEP_PARTS`. Weights that are not dropped stay on the host."""
        if drops_weights:
            self._drop_weights()
        if not self.on_gpu:
            for runner in self._runners:
                self.kernels.clear_cache(runner.cache)
            return
        self._release_graphs()
        gc.collect()
        for part in parts:
            for index in range(len(self._runners)):
                self._offload(part, index).free()

    def make_room(self) -> None:
        """Free enough of a GPU for a second copy of the weights, and keep the first somewhere."""
        self.free(["kv_cache"], drops_weights=False)
        if (weights := self._offload("weights", 0)).nbytes > self._offload("kv_cache", 0).nbytes:
            weights.free()

    def restore(self, parts: Sequence[str]) -> None:
        """Start to take back a GPU's memory for these parts, which fails if others have it."""
        offloads = [each for (part, _), each in self._offloads.items() if part in parts]

        def restore_all() -> str:
            gc.collect()  # Weights that failed to load may still be held by their exception.
            for offload in offloads:
                offload.restore()
            return ""

        self._start(restore_all if offloads else str)

    def record(self) -> None:
        """Capture a GPU's graphs again. Every part must be back in its memory."""
        self._offloads.clear()
        for runner in self._runners:
            runner.replays.record_buckets(runner.adapters is not None)

    def _start(self, work: Callable[[], str]) -> None:
        """Run `work` on the loader's thread, and make its result the next `outcome`."""

        def run() -> Outcome:
            try:
                return work(), ""
            except Exception as error:
                return "", str(error) or repr(error)

        self.outcome = self._loader.submit(run)

    def _offload(self, part: str, index: int) -> Offload:
        if (part, index) not in self._offloads:
            runner = self._runners[index]
            holder: object = runner.cache, runner.states, runner.logits
            if part == "weights":
                holder = getattr(runner, "decoder", None), runner.adapters, runner.images
            self._offloads[part, index] = Offload(holder, self.kernels.device, part == "weights")
        return self._offloads[part, index]

    def _release_graphs(self) -> None:
        """Destroy the CUDA graphs of all runners, which share their memory."""
        for runner in self._runners:
            if hasattr(runner, "decoder"):
                _forget_recordings(runner)
        self.kernels.release_recordings()

    def _drop_weights(self) -> None:
        runner = self._runners[0]
        self._offloads.pop(("weights", 0), None)
        if hasattr(runner, "decoder"):
            self._release_graphs()
            runner.replays.release()
            if runner.adapters:
                del runner.adapters.load  # This cache's cycle would keep the slots in memory.
            runner.adapters = runner.images = None
            del runner.decoder

    def _read(self, weights: Weights | None, copies: Path) -> _Staged:
        if weights is None:
            self._original.check_unchanged()
            staged = _Staged(self._original, self._load(self._original))
            self._original.check_unchanged()
            return staged
        own_copy = copies / weights.id
        folder = own_copy if own_copy.exists() or not weights.folder else Path(weights.folder)
        if not (weights.folder or own_copy.exists()):
            raise ModelError(
                f"{own_copy} is not on this worker's machine; set weight_updates.folder to a "
                "folder that all nodes share"
            )
        checkpoint = with_weights(self._original, folder)
        with ThreadPoolExecutor(2, "weight-files") as threads:
            files = checkpoint.weight_files
            copying = threads.submit(keep_copy, folder, files, checkpoint.watch, own_copy)
            hashing = threads.submit(lambda: checkpoint.version)
            parts = self._load(checkpoint)
            copying.result()
        version = hashing.result()
        checkpoint.check_unchanged()
        if weights.digest not in ("", version.weights):
            raise ModelError(f"{folder} no longer holds the weights of the last update")
        kept = with_weights(self._original, own_copy)
        vars(kept)["version"] = version
        return _Staged(kept, parts)


def _forget_recordings(runner: ModelRunner) -> None:
    run_layers = partial(runner.decoder.run_layers, cache=runner.cache, memory=runner.states)
    runner.replays.use(runner.decoder, run_layers)


class StageWeights(Struct, tag=True):
    """Starts to load weights. The rank goes on with later commands meanwhile."""

    weights: Weights | None
    copies: str

    def run(self, weights: RankWeights) -> None:
        weights.stage(self.weights, self.copies)


class DiscardWeights(Struct, tag=True):
    """Drops the staged weights, and perhaps the copy of some update's files."""

    copy: str | None

    def run(self, weights: RankWeights) -> None:
        weights.discard(self.copy)


class SwitchWeights(Struct, tag=True):
    """Uses the staged weights from the next step on."""

    def run(self, weights: RankWeights) -> None:
        weights.switch()


class FreeMemory(Struct, tag=True):
    """Frees the memory of the KV cache, of the weights, or of both."""

    parts: Sequence[str]
    drops_weights: bool

    def run(self, weights: RankWeights) -> None:
        weights.free(self.parts, self.drops_weights)


class MakeRoom(Struct, tag=True):
    """Frees enough of a GPU to stage weights."""

    def run(self, weights: RankWeights) -> None:
        weights.make_room()


class RestoreMemory(Struct, tag=True):
    """Starts to take back the memory that was freed."""

    parts: Sequence[str]

    def run(self, weights: RankWeights) -> None:
        weights.restore(self.parts)


class RecordGraphs(Struct, tag=True):
    """Captures the CUDA graphs again."""

    def run(self, weights: RankWeights) -> None:
        weights.record()


WeightsCommand = (
    StageWeights
    | DiscardWeights
    | SwitchWeights
    | FreeMemory
    | MakeRoom
    | RestoreMemory
    | RecordGraphs
)


class ChangeWeights(RankCommand):
    """Has a follower do to its `RankWeights` what rank 0 does to its own."""

    command: WeightsCommand

    def run_on_follower(self, state: FollowerState) -> None:
        self.command.run(state.weights)


class ReportOutcome(RankCommand):
    """Has the follower reply with the outcome of the last work that it started."""

    def run_on_follower(self, state: FollowerState) -> None:
        state.reply_with(state.weights.outcome.result)


class UpdatableEngine(Engine):
    """An engine whose weights can be replaced. Only the engine's thread may call these methods."""

    weights: RankWeights  # of rank 0
    leader: Leader

    def on_all_ranks(self, command: WeightsCommand) -> Future[Outcome]:
        """Run a command, and return rank 0's outcome."""
        self.leader.send(ChangeWeights(command))
        command.run(self.weights)
        return self.weights.outcome

    def follower_outcomes(self) -> Future[list[Outcome]] | None:
        """Ask for the followers' outcomes, if there are followers."""
        copier: Copier = self.tiers.tier_set.copier
        if not isinstance(copier, LeaderPageCopier):
            return None
        self.leader.send(ReportOutcome())
        return copier.collect_replies(Outcome)

    def switch_weights(self, weights: Weights | None) -> None:
        """Use the staged weights, under a new identity. The engine must have no request."""
        self.on_all_ranks(SwitchWeights())
        info = self.worker_info
        assert info.version and info.worker_identity
        version = replace(info.version, weights=self.weights.checkpoint.version.weights)
        # Every block's hash starts from this identity, so no tier can give a hit across versions.
        identity = replace(info.identity, model=version.id)
        self.worker_info = replace(
            info,
            identity=identity,
            worker_identity=replace(info.worker_identity, cache=identity),
            version=version,
            weights_id=weights.id if weights else "",
            weights_name=weights.name if weights else "",
        )
        self._empty_device_cache()

    def free_memory(self, command: FreeMemory | MakeRoom) -> None:
        """Forget what the caches hold, and run the command. The engine must have no request."""
        self._empty_device_cache()
        self.speculator.reset(None)  # A draft model's cache is freed too.
        self.on_all_ranks(command)

    def _empty_device_cache(self) -> None:
        self.tiers.poll()  # This saves the blocks that were evicted before now.
        for transfer in self.tiers.loader.transfers:
            transfer.stop(discard=True)
        self.tiers.cache.clear()
