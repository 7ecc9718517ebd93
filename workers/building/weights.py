"""Replaces a running engine's weights on every rank, and frees its memory while it sleeps.

New weights are first *staged*: loaded beside the old ones, on another thread, while the engine
serves. All that can fail does so then. The *switch* only exchanges references.
"""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..cache.tiers.copying import Copier
from ..common.protocol.control import Weights
from ..engine.engine import Engine
from ..models.checkpoint import Checkpoint, ModelError
from ..models.decoder import Decoder
from ..models.loading.updates import keep_copy, with_weights
from ..parallel.commands import FollowerState, RankCommand
from ..parallel.group import Leader
from ..parallel.page_copier import LeaderPageCopier
from ..runner.adapters import Adapters
from ..runner.images import HeldFeatures
from ..runner.runner import ModelRunner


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
    """The weights of one rank's runner, and any that are staged to replace them."""

    def __init__(
        self, runner: ModelRunner, checkpoint: Checkpoint, load: Callable[[Checkpoint], ModelParts]
    ) -> None:
        self.checkpoint = checkpoint  # where the present weights can be read
        self.kernels = runner.decoder.kernels
        self._original = checkpoint
        self._runner = runner
        self._load = load
        self._staged: dict[str, Future[_Staged]] = {}  # by update id; "" is the original
        self._loader = ThreadPoolExecutor(1, "weights")

    def stage(self, weights: Weights | None, copies: str) -> None:
        """Start to load an update, or the original weights, in place of any staged ones."""
        key = weights.id if weights else ""
        if key not in self._staged:
            self._staged = {key: self._loader.submit(self._read, weights, Path(copies))}

    def outcome(self) -> Callable[[], tuple[str, str]]:
        """Return a function that waits for the staged weights, and gives a digest or an error."""
        [staging] = self._staged.values()

        def wait() -> tuple[str, str]:
            if error := staging.exception():
                return "", str(error) or repr(error)
            return staging.result().checkpoint.version.weights, ""

        return wait

    def discard(self, copy: str | None) -> None:
        """Drop any staged weights, and delete the folder `copy` once nothing is writing it."""
        self._staged = {}
        if copy:
            self._loader.submit(shutil.rmtree, copy, ignore_errors=True)

    def switch(self) -> None:
        """Use the staged weights. No step may be scheduled or in flight."""
        _, staging = self._staged.popitem()
        staged = staging.result()
        runner = self._runner
        self.checkpoint = staged.checkpoint
        _release(runner.adapters)
        runner.decoder, runner.adapters, runner.images = staged.parts
        run_layers = partial(runner.decoder.run_layers, cache=runner.cache, memory=runner.states)
        runner.replays.use(runner.decoder, run_layers)
        if runner.replays.shapes is not None:  # The CPU records each shape when it first needs it.
            runner.replays.record_buckets(runner.adapters is not None)

    def free(self, weights_too: bool) -> None:
        """Give the KV cache's memory back to the system, and perhaps that of the weights."""
        runner = self._runner
        self.kernels.clear_cache(runner.cache)
        if weights_too and hasattr(runner, "decoder"):
            runner.replays.release()
            _release(runner.adapters)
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


def _release(adapters: Adapters | None) -> None:
    """Drop the cache of adapters, whose reference cycle would keep their slots in memory."""
    if adapters:
        del adapters.load


class StageWeights(RankCommand):
    """Starts to load weights. The follower goes on with later commands meanwhile."""

    weights: Weights | None
    copies: str

    def run_on_follower(self, state: FollowerState) -> None:
        state.weights.stage(self.weights, self.copies)


class ReportStaged(RankCommand):
    """Has the follower reply with the digest of its staged weights, or with their error."""

    def run_on_follower(self, state: FollowerState) -> None:
        state.reply_with(state.weights.outcome())


class DiscardWeights(RankCommand):
    """Drops the staged weights, and perhaps the copy of some update's files."""

    copy: str | None

    def run_on_follower(self, state: FollowerState) -> None:
        state.weights.discard(self.copy)


class SwitchWeights(RankCommand):
    """Uses the staged weights from the next step on."""

    def run_on_follower(self, state: FollowerState) -> None:
        state.weights.switch()


class FreeMemory(RankCommand):
    """Frees the KV cache, and perhaps the weights."""

    weights_too: bool

    def run_on_follower(self, state: FollowerState) -> None:
        state.weights.free(self.weights_too)


class UpdatableEngine(Engine):
    """An engine whose weights can be replaced. Only the engine's thread may call these methods."""

    weights: RankWeights  # of rank 0
    leader: Leader

    def stage_weights(self, weights: Weights | None, copies: str) -> Callable[[], tuple[str, str]]:
        """Have every rank start to load weights. Return rank 0's `RankWeights.outcome`."""
        self.leader.send(StageWeights(weights, copies))
        self.weights.stage(weights, copies)
        return self.weights.outcome()

    def followers_staged(self) -> Future[list[tuple[str, str]]] | None:
        """Ask for the followers' outcomes, if there are followers."""
        copier: Copier = self.tiers.tier_set.copier
        if not isinstance(copier, LeaderPageCopier):
            return None
        self.leader.send(ReportStaged())
        return copier.collect_replies(tuple[str, str])

    def discard_weights(self, copy: str | None) -> None:
        self.leader.send(DiscardWeights(copy))
        self.weights.discard(copy)

    def switch_weights(self, weights: Weights | None) -> None:
        """Use the staged weights, under a new identity. The engine must have no request."""
        self.leader.send(SwitchWeights())
        self.weights.switch()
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

    def free_memory(self, weights_too: bool) -> None:
        """Free the KV cache, and perhaps the weights. The engine must have no request."""
        self._empty_device_cache()
        self.leader.send(FreeMemory(weights_too))
        self.weights.free(weights_too)

    def _empty_device_cache(self) -> None:
        self.tiers.poll()  # This saves the blocks that were evicted before now.
        for transfer in self.tiers.loader.transfers:
            transfer.stop(discard=True)
        self.tiers.cache.clear()
