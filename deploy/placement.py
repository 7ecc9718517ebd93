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
Served = ModelSettings | EncoderSettings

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
        _with_gpus(model, 1.0, hardware) if model.ranks > 1 else model for model in settings.models
    ]
    gpu_share = _gpu_share(models, encoders, hardware)
    models = [_with_gpus(model, gpu_share, hardware) for model in models]
    # Encoders work in bursts, so they take no cores away from the models.
    workers = _busy_ranks(models) or sum(each.workers for each in encoders)
    cores = hardware.cores_each(workers)
    threads = max(1, floor(cores))
    models = [
        _filled(m, threads=threads, cpus_per_worker=_cores_reserved(m, cores, threads))
        for m in models
    ]
    encoders = [_filled(each, threads=threads) for each in encoders]
    return settings.model_copy(update={"models": tuple(models), "encoders": tuple(encoders)})


def place_beside(model: Placed, others: Sequence[Served], hardware: Hardware) -> Placed:
    """Fill in the threads and GPU share of a model that joins a running server.

    It reserves no CPUs, since the config's models have reserved them all. A replacement gets what
    the model of its name has.
    """
    if replaced := next((other for other in others if other.name == model.name), None):
        inherited = {"threads": replaced.threads, "gpus_per_worker": replaced.gpus_per_worker}
        model = _filled(model, **{key: value for key, value in inherited.items() if value})
    staying: list[Served] = [other for other in others if other is not replaced]
    generating = [each for each in (*staying, model) if isinstance(each, ModelSettings)]
    threads = max(1, floor(hardware.cores_each(_busy_ranks(generating) or model.workers)))
    if isinstance(model, EncoderSettings):
        return _filled(_with_gpus(model, ENCODER_GPU_SHARE, hardware), threads=threads)
    taken = sum(reservations(other)["GPU"] for other in staying if not other.on_demand)
    share = _round_down((hardware.gpus - taken) / model.max_ranks)
    if not 0 < share < 1 or model.ranks > 1:
        share = 1.0
    return _filled(_with_gpus(model, share, hardware), threads=threads, cpus_per_worker=0)


def reservations(model: Served) -> dict[str, float]:
    """Return what Ray reserves for a placed model while it has its least number of workers."""
    if isinstance(model, EncoderSettings):
        return {"CPU": 0, "GPU": model.workers * (model.gpus_per_worker or 0)}
    ranks = (model.workers + model.prefill_workers) * model.ranks
    return {
        "CPU": ranks * (model.cpus_per_worker or 0),
        "GPU": ranks * (model.gpus_per_worker or 0),
    }


def _busy_ranks(models: Sequence[ModelSettings]) -> int:
    """Return how many ranks share the cores. On-demand models are taken to work one at a time."""
    resident = sum(model.max_ranks for model in models if not model.on_demand)
    return resident + max((model.max_ranks for model in models if model.on_demand), default=0)


def _cores_reserved(model: ModelSettings, cores: float, threads: int) -> float:
    if model.on_demand:
        return 0
    return min(cores, 1 if model.gpus_per_worker else model.threads or threads)


def _may_use_gpu(model: ModelSettings | EncoderSettings) -> bool:
    return model.device in ("auto", "cuda")


def _with_gpus(model: Placed, share: float, hardware: Hardware) -> Placed:
    """Default `gpus_per_worker` to `share` if the model will run on a GPU, and clear it if not.

    This also resolves `device: auto`. Ray does not hide GPUs from an actor that asked for none, and
    a worker that was given one must not fall back to the CPU.
    """
    if model.device == "cuda" and not hardware.gpus and not model.gpus_per_worker:
        raise ConfigError(f"{model.name} has `device: cuda`, but Ray sees no GPU; try `auto`")
    expects_gpu = hardware.gpus or (hardware.grows and model.gpus_per_worker)
    if model.device == "cuda" or (model.device == "auto" and expects_gpu):
        return _filled(model, gpus_per_worker=share).model_copy(update={"device": "cuda"})
    device = "cpu" if model.device == "auto" else model.device
    return model.model_copy(update={"gpus_per_worker": None, "device": device})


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
