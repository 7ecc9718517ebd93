"""The settings of a whole server: the `args` of its Serve application."""

from collections import Counter
from typing import Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from .api import ApiSettings, RequestSettings
from .base import Section, Served
from .encoder import EncoderSettings
from .engine import EngineSettings
from .routing import RoutingSettings


class AutoscalingSettings(Section):
    max_workers: PositiveInt = Field(description="The model's `workers` is then the least.")
    target_requests: PositiveFloat = Field(16, description="Running and waiting, for each worker.")
    upscale_delay_s: NonNegativeFloat = Field(10, description="How long the excess must last.")
    downscale_delay_s: NonNegativeFloat = Field(300, description="How long the lull must last.")


class ModelSettings(EngineSettings, Served):
    """One generating model and its workers."""

    workers: PositiveInt = Field(1, description="Each holds the weights and a cache of its own.")
    prefill_workers: NonNegativeInt = Field(
        0,
        description="Further workers, that only [compute long prompts](routing.md#split-prefill).",
    )
    autoscaling: AutoscalingSettings | None = Field(None, description="Adds workers under load.")
    cpus_per_worker: NonNegativeFloat | None = Field(
        None, description="What Ray reserves for a worker. By default its share of the cores."
    )
    gpus_per_worker: PositiveFloat | None = Field(
        None, le=1, description="A worker's share of one GPU. By default the GPUs are split evenly."
    )
    max_waiting_requests: NonNegativeInt = Field(
        128, description="What a worker accepts beyond `max_running_sequences`; then 429."
    )
    requests: RequestSettings = RequestSettings()

    @property
    def max_workers(self) -> int:
        return self.autoscaling.max_workers if self.autoscaling else self.workers

    @property
    def max_replicas(self) -> int:
        """The most workers of both kinds."""
        return self.max_workers + self.prefill_workers

    @property
    def max_ranks(self) -> int:
        return self.max_replicas * self.tensor_parallel_size

    @property
    def max_requests(self) -> int:
        """The most that one worker holds, running and waiting."""
        return self.max_running_sequences + self.max_waiting_requests

    @model_validator(mode="after")
    def _ranks_share_no_gpu(self) -> Self:
        if self.tensor_parallel_size > 1 and self.gpus_per_worker not in (None, 1):
            raise ValueError(
                f"gpus_per_worker is {self.gpus_per_worker:g}, but with tensor_parallel_size "
                f"{self.tensor_parallel_size} each rank needs a whole GPU; leave it out"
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
    max_moves: NonNegativeInt = Field(10, description="How many workers one request may outlive.")
    stall_timeout_s: float = Field(
        30, ge=1, description="A worker whose step takes longer than this is replaced."
    )
    worker_wait_s: NonNegativeFloat = Field(
        30, description="How long a request waits when no worker is ready; then 503."
    )


class Settings(Section):
    models: tuple[ModelSettings, ...] = Field((), description="The models that generate.")
    encoders: tuple[EncoderSettings, ...] = Field((), description="Those that embed or rerank.")
    routers: PositiveInt = Field(1, description="Processes that serve HTTP and choose workers.")
    routing: RoutingSettings = RoutingSettings()
    failover: FailoverSettings = FailoverSettings()
    api: ApiSettings = ApiSettings()
    shutdown_grace_s: NonNegativeFloat = Field(
        30, description="How long a router or worker that is told to stop may finish its requests."
    )
    log_requests: bool = Field(True, description="One line of JSON for each request.")
    otlp_endpoint: str | None = Field(
        None, min_length=1, description="Where [traces](monitoring.md#traces) go."
    )
    vllm_metrics: bool = Field(False, description="Also exports [vLLM's names](vllm.md#metrics).")

    @property
    def served(self) -> list[Served]:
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
