"""Starts a replica's followers as Ray actors, each in its bundle of the placement group."""

import os
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...configs.settings import ModelSettings
from ..parallel.launching import JoinInfo, RankLauncher, RankProcess
from .follower import follow


def bundles_by_rank(nodes: list[str]) -> list[int]:
    """Order the bundles node by node, given their nodes, so that a stage's ranks stay together."""
    return sorted(range(len(nodes)), key=lambda bundle: nodes.index(nodes[bundle]))


class RankActor:
    """A follower as a Ray actor. Ray shows this class's name as the title of the process."""

    def follow(self, join_info: JoinInfo) -> None:
        follow(join_info, ray.get_runtime_context().get_node_id())


class ActorLauncher(RankLauncher):
    """The launcher of a worker that runs in Ray Serve."""

    def __init__(self, model: ModelSettings, hang_timeout_s: float) -> None:
        self.host = ray.util.get_node_ip_address()
        self.machine = ray.get_runtime_context().get_node_id()
        self.hang_timeout_s = hang_timeout_s
        self._model = model

    def start(self, join_info: JoinInfo) -> RankProcess:
        group = ray.util.get_current_placement_group()
        assert group, "a worker with several ranks is deployed in a placement group"
        nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        bundle = bundles_by_rank([nodes[index] for index in range(len(nodes))])[join_info.index]
        actor: Any = ray.remote(RankActor).options(
            num_cpus=self._model.cpus_per_worker or 0,
            num_gpus=self._model.gpus_per_worker or 0,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
        )
        return _Actor(actor.remote(), join_info)

    def lost(self) -> None:
        """Exit at once, since the engine may be stuck anywhere.

        The routers then move the worker's requests, and Serve replaces it.
        """
        os._exit(1)


class _Actor:
    """A `RankProcess` that is a Ray actor."""

    def __init__(self, handle: Any, join_info: JoinInfo) -> None:
        self._handle = handle
        self._ended = handle.follow.remote(join_info).future()

    def alive(self) -> bool:
        return not self._ended.done()

    def kill(self) -> None:
        ray.kill(self._handle)
