"""Divides the cores and GPUs among the workers whose settings do not say what they get."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor
from typing import Self, TypeVar

import ray
from ray._private.utils import get_num_cpus

from ..configs.encoder import EncoderSettings
from ..configs.keys import ConfigError
from ..configs.settings import ModelSettings, Settings

Placed = TypeVar("Placed", ModelSettings, EncoderSettings)

ENCODER_GPU_SHARE = 0.1
_IN_KUBERAY = "RAY_USAGE_STATS_KUBERAY_IN_USE"  # the operator sets it in every pod


@dataclass(frozen=True)
class Hardware:
    """The cores of each node, and the number of GPUs in all."""

    node_cores: Sequence[int]
    gpus: int
    grows: bool = False  # nodes with GPUs may arrive after the application

    @classmethod
    def local(cls, gpus: int = 0) -> Self:
        cores = int(get_num_cpus())
        if hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        return cls([max(1, cores)], gpus)

    @classmethod
    def of_cluster(cls) -> Self:
        if not ray.is_initialized():
            return cls.local()
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
        gpus = int(sum(node.get("GPU", 0) for node in nodes))
        return cls(cores or [1], gpus, grows=_IN_KUBERAY in os.environ)

    def cores_each(self, workers: int) -> float:
        """Return the most cores that each of `workers` can get, with none spanning two nodes."""
        if workers > sum(self.node_cores):
            return _round_down(1 / ceil(workers / sum(self.node_cores)))
        shares = range(1, max(self.node_cores) + 1)
        return max(n for n in shares if sum(cores // n for cores in self.node_cores) >= workers)


def place(settings: Settings, hardware: Hardware) -> Settings:
    """Return the settings with threads, CPUs and GPU shares filled in.

    Afterwards `gpus_per_worker` is set for exactly those models that run on a GPU.
    """
    encoders = [_with_gpus(each, ENCODER_GPU_SHARE, hardware) for each in settings.encoders]
    models = [
        _with_gpus(model, 1.0, hardware) if model.tensor_parallel_size > 1 else model
        for model in settings.models
    ]
    gpu_share = _gpu_share(models, encoders, hardware)
    models = [_with_gpus(model, gpu_share, hardware) for model in models]
    # Encoders work in bursts, so they take no cores away from the models.
    workers = sum(m.max_ranks for m in models) or sum(each.workers for each in encoders)
    cores = hardware.cores_each(workers)
    threads = max(1, floor(cores))
    models = [
        _filled(m, threads=threads, cpus_per_worker=min(cores, _cores_wanted(m, threads)))
        for m in models
    ]
    encoders = [_filled(each, threads=threads) for each in encoders]
    return settings.model_copy(update={"models": tuple(models), "encoders": tuple(encoders)})


def _cores_wanted(model: ModelSettings, threads: int) -> int:
    return 1 if model.gpus_per_worker else model.threads or threads


def _may_use_gpu(model: ModelSettings | EncoderSettings) -> bool:
    return model.device in ("auto", "cuda")


def _with_gpus(model: Placed, share: float, hardware: Hardware) -> Placed:
    """Default `gpus_per_worker` to `share` if the model will run on a GPU, and clear it if not."""
    if model.device == "cuda" and not hardware.gpus and not model.gpus_per_worker:
        raise ConfigError(f"{model.name} has `device: cuda`, but Ray sees no GPU; try `auto`")
    expects_gpu = hardware.gpus or (hardware.grows and model.gpus_per_worker)
    if model.device == "cuda" or (model.device == "auto" and expects_gpu):
        return _filled(model, gpus_per_worker=share)
    return model.model_copy(update={"gpus_per_worker": None})


def _gpu_share(
    models: Sequence[ModelSettings], encoders: Sequence[EncoderSettings], hardware: Hardware
) -> float:
    """Return the share of a GPU for each worker that has no `gpus_per_worker` of its own."""
    wanting = [model for model in models if _may_use_gpu(model)]
    workers = sum(model.max_replicas for model in wanting if not model.gpus_per_worker)
    taken = [m.gpus_per_worker for m in wanting for _ in range(m.max_ranks) if m.gpus_per_worker]
    taken += [e.gpus_per_worker for e in encoders for _ in range(e.workers) if e.gpus_per_worker]
    gpus = hardware.gpus - taken.count(1)
    fractions = [share for share in taken if share < 1]
    if not (workers and hardware.gpus) or gpus >= workers + len(fractions):
        return 1.0
    # Ray may put any fractional reservation on any GPU, so each GPU sets aside enough for as many
    # of the largest as it could get.
    free_share = 0.0
    if gpus > 0:
        free_share = 1 - ceil(len(fractions) / gpus) * max(fractions, default=0)
    if free_share <= 0:
        raise ConfigError(
            f"{hardware.gpus} GPUs leave no room for {workers} more workers; "
            "set `gpus_per_worker` for every model, or `device: cpu` for some"
        )
    return _round_down(free_share / ceil(workers / gpus))


def _round_down(share: float) -> float:
    return floor(share * 1000 + 1e-6) / 1000


def _filled(model: Placed, **values: float) -> Placed:
    """Return a copy with those of `values` that the settings left as None."""
    unset = {name: value for name, value in values.items() if getattr(model, name) is None}
    return model.model_copy(update=unset)
