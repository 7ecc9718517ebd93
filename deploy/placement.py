"""Shares out cores and GPUs among workers whose settings leave that open."""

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
        """A rank lives on one node, so the share is the largest that fits `workers` times."""
        if workers > sum(self.node_cores):
            return _round_down(1 / ceil(workers / sum(self.node_cores)))
        shares = range(1, max(self.node_cores) + 1)
        return max(n for n in shares if sum(cores // n for cores in self.node_cores) >= workers)


def place(settings: Settings, hardware: Hardware) -> Settings:
    """Fill in threads and CPUs, and `gpus_per_worker` for exactly those that run on a GPU."""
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


def _may_use_gpu(each: ModelSettings | EncoderSettings) -> bool:
    return each.device in ("auto", "cuda")


def _with_gpus(each: Placed, share: float, hardware: Hardware) -> Placed:
    if each.device == "cuda" and not hardware.gpus and not each.gpus_per_worker:
        raise ConfigError(f"{each.name} has `device: cuda`, but Ray sees no GPU; try `auto`")
    expected = hardware.gpus or (hardware.grows and each.gpus_per_worker)
    if each.device == "cuda" or (each.device == "auto" and expected):
        return _filled(each, gpus_per_worker=share)
    return each.model_copy(update={"gpus_per_worker": None})


def _gpu_share(
    models: Sequence[ModelSettings], encoders: Sequence[EncoderSettings], hardware: Hardware
) -> float:
    wanting = [model for model in models if _may_use_gpu(model)]
    workers = sum(model.max_replicas for model in wanting if not model.gpus_per_worker)
    taken = [m.gpus_per_worker for m in wanting for _ in range(m.max_ranks) if m.gpus_per_worker]
    taken += [e.gpus_per_worker for e in encoders for _ in range(e.workers) if e.gpus_per_worker]
    gpus = hardware.gpus - taken.count(1)
    parts = [share for share in taken if share < 1]
    if not (workers and hardware.gpus) or gpus >= workers + len(parts):
        return 1.0
    # Ray may put any of them on any GPU, so each GPU keeps room for as many as it could get.
    room = 1 - ceil(len(parts) / gpus) * max(parts, default=0) if gpus > 0 else 0
    if room <= 0:
        raise ConfigError(
            f"{hardware.gpus} GPUs leave no room for {workers} more workers; "
            "set `gpus_per_worker` for every model, or `device: cpu` for some"
        )
    return _round_down(room / ceil(workers / gpus))


def _round_down(share: float) -> float:
    return floor(share * 1000 + 1e-6) / 1000


def _filled(each: Placed, **values: float) -> Placed:
    return each.model_copy(update={k: v for k, v in values.items() if getattr(each, k) is None})
