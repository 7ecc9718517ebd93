"""Settings of one generating worker."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    field_validator,
    model_validator,
)

from .base import CheckpointSettings, FileName, Section
from .images import ImageSettings

Name = Annotated[str, Field(min_length=1)]


class SpeculationSettings(Section):
    """How speculative decoding proposes and verifies draft tokens."""

    drafter: Literal["auto", "suffix", "ngram", "mtp", "eagle3", "dflash", "model", "none"] = Field(
        "auto",
        description="The [drafter](speculation.md#drafters) proposes tokens. `auto` looks them up "
        "as `suffix` does, and also runs the `draft_model` or else the model's own head.",
    )
    draft_model: str | None = Field(
        None, description="This smaller model, or this trained head, proposes drafts."
    )
    draft_revision: str | None = Field(
        None, description="The draft model is loaded from this branch, tag or commit."
    )
    max_drafts: int = Field(
        16, ge=1, le=64, description="One sequence gets at most this many draft tokens in a step."
    )
    strategy: Literal["target_match", "greedy", "nucleus"] = Field(
        "target_match",
        description="The [strategy](speculation.md#strategies) decides which drafts are accepted. "
        "`nucleus` changes the output distribution.",
    )
    verify_window: int = Field(
        0,
        ge=0,
        description="Under `strategy: nucleus`, the model's second choice is also accepted if "
        "this many later drafts are all its first.",
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.drafter in ("model", "eagle3", "dflash") and not self.draft_model:
            raise ValueError(f"`drafter: {self.drafter}` needs a draft_model")
        if self.drafter in ("suffix", "ngram", "none") and self.draft_model:
            raise ValueError(
                f"`drafter: {self.drafter}` takes no draft_model; leave one of them out"
            )
        if self.draft_revision and not self.draft_model:
            raise ValueError(f"draft_revision is {self.draft_revision!r}, but needs a draft_model")
        if self.verify_window and self.strategy != "nucleus":
            raise ValueError(f"verify_window needs `strategy: nucleus`, not {self.strategy!r}")
        return self


class GraphSettings(Section):
    """On a GPU, a step that fits a bucket of each list is padded and replayed as a CUDA graph."""

    enabled: bool = Field(
        True, description="Without graphs, start-up is faster and decoding slower."
    )
    batch_sizes: tuple[PositiveInt, ...] | None = Field(
        None,
        description="A step's sequences are padded up to one of these counts. The default is the "
        "powers of two, up to `max_running_sequences`.",
    )
    token_counts: tuple[PositiveInt, ...] | None = Field(
        None,
        description="A step's tokens, drafts included, are padded up to one of these counts. The "
        "default goes up to 512, or further if a full batch and its drafts need that.",
    )


class LoraSettings(Section):
    """The LoRA adapters of one model."""

    adapters: dict[Name, Name] = Field(
        {}, description="Each served name maps to an adapter's PEFT folder."
    )
    folder: Name | None = Field(
        None, description="Adapters inside this folder can be loaded while serving."
    )
    max_resident: PositiveInt = Field(4, description="One batch can use this many adapters.")
    max_rank: PositiveInt = Field(
        64, description="An adapter's rank is at most this. Every slot is sized for it."
    )
    extra_vocab_size: NonNegativeInt = Field(
        256, description="An adapter may add this many tokens to the model's vocabulary."
    )

    @property
    def enabled(self) -> bool:
        return bool(self.adapters or self.folder)


class DiskSettings(Section):
    """The tier that keeps KV blocks on disk."""

    path: FileName | None = Field(
        None,
        min_length=1,
        description="The [disk tier](tiers.md#disk) lives in this folder. Without one, the tier "
        "is off.",
    )
    gb: PositiveFloat | None = Field(
        None,
        description="The folder holds this many GiB, for all who share it. The default is the "
        "size that it was last given, or 16.",
    )
    lifetime_s: PositiveFloat | None = Field(
        None,
        description="An entry expires this many seconds after it was written. By default none "
        "expires.",
    )

    @model_validator(mode="after")
    def _has_a_folder(self) -> Self:
        # A size of 16 is the default, so it does not show that the tier was wanted.
        if self.path is None and (self.lifetime_s or self.gb not in (None, 16)):
            raise ValueError("gb and lifetime_s need a path, which turns the disk tier on")
        return self


class EngineSettings(CheckpointSettings):
    """The settings from which a worker builds its engine."""

    model_impl: Literal["auto", "native", "transformers"] = Field(
        "auto",
        description="Under `auto`, a family without native support runs [through "
        "transformers](transformers.md). The other values allow only one way.",
    )
    quantization: Annotated[str, StringConstraints(to_lower=True)] | None = Field(
        None, description="`q8_0` or `q4_0` [quantises the weights](quantisation.md) as they load."
    )
    tensor_parallel_size: int = Field(
        1,
        ge=1,
        le=64,
        description="This many processes, or ranks, [share one worker's model](parallelism.md). "
        "Threads, CPUs, GPUs and cache sizes then count for each rank.",
    )
    pipeline_parallel_size: int = Field(
        1,
        ge=1,
        le=64,
        description="A worker's layers are cut into this many [stages](parallelism.md#pipeline-"
        "stages). Each stage has `tensor_parallel_size` ranks.",
    )
    cpu_products: Literal["auto", "float32", "bfloat16"] = Field(
        "auto",
        description="The CPU's matmuls round their inputs to this type. `auto` takes "
        "[`bfloat16`](performance.md#bfloat16-matmuls) where the weights and the CPU allow it.",
    )
    batch_invariant: bool = Field(
        False,
        description="If true, a GPU gives [the same bits in any "
        "batch](gpu.md#the-same-answer-in-any-batch).",
    )
    kv_cache_gb: PositiveFloat | None = Field(
        None,
        description="The KV cache takes this many GiB. The default is 2 on the CPU, and on a GPU "
        "what is left of the worker's share.",
    )
    state_cache_gb: PositiveFloat | None = Field(
        None,
        description="This many GiB of `kv_cache_gb` hold [recurrent "
        "state](models.md#recurrent-state), if the model has any. The default is half, or all if "
        "it has no attention.",
    )
    kv_host_gb: NonNegativeFloat = Field(
        0,
        description="Each worker keeps this many GiB of evicted blocks in its [host "
        "tier](tiers.md#host).",
    )
    kv_disk: DiskSettings = DiskSettings()
    kv_cache_dtype: Literal["auto", "float16", "bfloat16", "int8"] = Field(
        "auto",
        description="The cache stores KV in this type. `int8` [holds about twice the "
        "tokens](models.md#8-bit-kv).",
    )
    gpu_memory_utilization: float = Field(
        0.9, gt=0, le=1, description="A worker uses this fraction of its share of the GPU's memory."
    )
    tuning_s: NonNegativeFloat = Field(
        60,
        description="A GPU worker's start spends at most about this many seconds "
        "[timing kernels](gpu.md#tuning). Later starts reuse the result.",
    )
    block_size: Literal[16, 32, 64, 128, 256] = Field(
        16, description="A block of KV holds this many tokens."
    )
    max_context_tokens: PositiveInt | None = Field(
        None,
        description="A sequence has at most this many tokens. The default is the model's limit, "
        "or what the cache holds if that is less.",
    )
    max_step_tokens: PositiveInt | None = Field(
        None,
        description="One step computes at most this many tokens. The default is 512 on the CPU "
        "and 8,192 on a GPU.",
    )
    max_running_sequences: PositiveInt = Field(
        256,
        description="One batch has at most this many sequences. Each of a request's samples or "
        "beams counts.",
    )
    max_mask_ms: PositiveFloat = Field(
        20,
        description="A grammar's token masks may take this many milliseconds of CPU time for each "
        "token, on average.",
    )
    speculation: SpeculationSettings = SpeculationSettings()
    graphs: GraphSettings = GraphSettings()
    lora: LoraSettings = LoraSettings()
    images: ImageSettings = ImageSettings()

    @property
    def ranks(self) -> int:
        """The number of processes in one worker."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @field_validator("kv_cache_dtype", mode="before")
    @classmethod
    def _takes_vllm_names(cls, name: object) -> object:
        return "int8" if name in ("fp8", "int8_per_token_head") else name
