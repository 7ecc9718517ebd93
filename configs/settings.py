"""The settings of a whole server: the `args` of its Serve application."""

from collections import Counter
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from .api import ApiSettings, RequestSettings
from .base import FileName, Section, ServedSettings
from .encoder import EncoderSettings
from .engine import EngineSettings
from .loading import LoadingSettings
from .routing import RoutingSettings


class AutoscalingSettings(Section):
    """When Serve adds and removes a model's workers."""

    max_workers: PositiveInt = Field(
        description="The model grows to at most this many workers. Its `workers` is the minimum."
    )
    ttft_goal_s: PositiveFloat | None = Field(
        None,
        description="If this is set, scaling aims at a first token [within this many "
        "seconds](scaling.md#to-a-latency-goal).",
    )
    tpot_goal_s: PositiveFloat | None = Field(
        None, description="If this is set, scaling aims at this many seconds for each later token."
    )
    within_goal: float = Field(
        0.95, gt=0, lt=1, description="This share of the requests should meet the goals."
    )
    target_requests: PositiveFloat = Field(
        16,
        description="Without a goal, scaling aims at this many running and waiting requests for "
        "each worker.",
    )
    upscale_delay_s: NonNegativeFloat | None = Field(
        None,
        description="Workers are added once they have been needed for this many seconds. The "
        "default is 10, or 0 with a goal.",
    )
    downscale_delay_s: NonNegativeFloat | None = Field(
        None,
        description="Workers are removed once they have been spare for this many seconds. The "
        "default is 300, or a worker's start-up time with a goal.",
    )

    @property
    def has_goal(self) -> bool:
        return bool(self.ttft_goal_s or self.tpot_goal_s)


class WeightUpdateSettings(Section):
    """How a trainer's [weight updates](training.md) reach the workers."""

    folder: FileName | None = Field(
        None,
        min_length=1,
        description="Workers keep the last update's files in this folder, which several nodes "
        "should share. The default is in Ray's session folder.",
    )
    backend: Literal["auto", "nccl", "gloo"] = Field(
        "auto", description="Tensors arrive over this. `auto` is NCCL on a GPU, and otherwise gloo."
    )


class ModelSettings(EngineSettings, ServedSettings):
    """One generating model and its workers."""

    workers: PositiveInt = Field(
        1,
        description="The model has this many workers, each with the weights and a cache of its "
        "own.",
    )
    prefill_workers: NonNegativeInt = Field(
        0,
        description="This many further workers only [compute long "
        "prompts](routing.md#split-prefill).",
    )
    autoscaling: AutoscalingSettings | None = Field(
        None, description="If this is set, workers are added under load."
    )
    cpus_per_worker: NonNegativeFloat | None = Field(
        None,
        description="Ray reserves this many CPUs for a worker. The default is its share of the "
        "cores.",
    )
    gpus_per_worker: PositiveFloat | None = Field(
        None,
        le=1,
        description="A worker reserves this share of one GPU. By default the GPUs are split "
        "evenly.",
    )
    max_waiting_requests: NonNegativeInt = Field(
        128,
        description="A worker accepts this many requests beyond `max_running_sequences`. Further "
        "ones get a 429.",
    )
    requests: RequestSettings = RequestSettings()
    weight_updates: WeightUpdateSettings = WeightUpdateSettings()

    @property
    def max_workers(self) -> int:
        return self.autoscaling.max_workers if self.autoscaling else self.workers

    @property
    def max_replicas(self) -> int:
        """The largest number of workers, prefill workers included."""
        return self.max_workers + self.prefill_workers

    @property
    def max_ranks(self) -> int:
        return self.max_replicas * self.ranks

    @property
    def max_requests(self) -> int:
        """The largest number of requests that one worker holds, running and waiting."""
        return self.max_running_sequences + self.max_waiting_requests

    @model_validator(mode="after")
    def _ranks_share_no_gpu(self) -> Self:
        if self.ranks > 1 and self.gpus_per_worker not in (None, 1):
            raise ValueError(
                f"gpus_per_worker is {self.gpus_per_worker:g}, but with {self.ranks} ranks in a "
                "worker each rank needs a whole GPU; leave it out"
            )
        return self

    @model_validator(mode="after")
    def _can_grow(self) -> Self:
        if self.max_workers < self.workers:
            raise ValueError(
                f"autoscaling.max_workers is {self.max_workers}, below workers, {self.workers}"
            )
        return self


class FailoverSettings(Section):
    """What happens to requests when a worker fails or stalls."""

    max_moves: NonNegativeInt = Field(
        10, description="A request is moved to another worker at most this many times."
    )
    stall_timeout_s: float = Field(
        30, ge=1, description="A worker whose step takes longer than this is replaced."
    )
    worker_wait_s: NonNegativeFloat = Field(
        30, description="A request waits this many seconds for a ready worker, and then gets a 503."
    )


class Settings(Section):
    """The root of the settings."""

    models: tuple[ModelSettings, ...] = Field((), description="These models generate text.")
    encoders: tuple[EncoderSettings, ...] = Field(
        (), description="These models embed, rerank or classify."
    )
    routers: PositiveInt = Field(
        1, description="This many processes serve HTTP and choose workers."
    )
    memory_gb: PositiveFloat | None = Field(
        None,
        description="The workers of all models [keep within](changing-models.md#the-memory-budget) "
        "this many GiB of host memory.",
    )
    loading: LoadingSettings = LoadingSettings()
    routing: RoutingSettings = RoutingSettings()
    failover: FailoverSettings = FailoverSettings()
    api: ApiSettings = ApiSettings()
    shutdown_grace_s: NonNegativeFloat = Field(
        30,
        description="A router or worker that is told to stop has this many seconds to finish its "
        "requests.",
    )
    log_requests: bool = Field(
        True, description="If true, each request is logged as one line of JSON."
    )
    otlp_endpoint: str | None = Field(
        None,
        min_length=1,
        description="[Traces](monitoring.md#traces) are sent to this OTLP endpoint.",
    )
    vllm_metrics: bool = Field(
        False,
        description="If true, metrics are also exported under [vLLM's names](vllm.md#metrics).",
    )

    @property
    def served(self) -> list[ModelSettings | EncoderSettings]:
        return [*self.models, *self.encoders]

    @model_validator(mode="after")
    def _names_are_distinct(self) -> Self:
        names = [name for each in self.served for name in (each.name, *each.aliases)]
        if not names:
            raise ValueError("there is nothing to serve; list a model under `models` or `encoders`")
        names += [adapter for model in self.models for adapter in model.lora.adapters]
        name, uses = Counter(names).most_common(1)[0]
        if uses > 1:
            raise ValueError(f"{name!r} is served twice; give one a different `served_model_name`")
        return self
