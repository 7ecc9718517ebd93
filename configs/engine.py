"""Settings of one generating worker."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    field_validator,
    model_validator,
)

from .base import Checkpointed, FileName, Section
from .images import ImageSettings

Name = Annotated[str, Field(min_length=1)]


class SpeculationSettings(Section):
    drafter: Literal["suffix", "ngram", "model", "none"] = Field(
        "suffix",
        description="`ngram` looks in the request itself; `suffix` also in earlier outputs.",
    )
    draft_model: str | None = Field(None, description="For `drafter: model`.")
    draft_revision: str | None = Field(None, description="As `revision`, for `draft_model`.")
    max_drafts: int = Field(16, ge=1, le=64, description="For one sequence in one step.")
    strategy: Literal["target_match", "greedy", "nucleus"] = Field(
        "target_match", description="`nucleus` changes the output distribution."
    )
    verify_window: int = Field(0, ge=0, description="For `strategy: nucleus`.")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.drafter == "model") != (self.draft_model is not None):
            raise ValueError("draft_model and `drafter: model` go together; set both or neither")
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
    batch_sizes: tuple[PositiveInt, ...] = Field(
        (1, 2, 4, 8, 16, 32, 64, 128, 256), description="Buckets for the sequences in a step."
    )
    token_counts: tuple[PositiveInt, ...] = Field(
        (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512),
        description="Buckets for the tokens in a step, drafts included.",
    )


class LoraSettings(Section):
    adapters: dict[Name, Name] = Field({}, description="Served name to PEFT folder.")
    folder: Name | None = Field(
        None, description="Allows loading adapters from inside this folder while serving."
    )
    max_resident: PositiveInt = Field(4, description="Adapters that one batch can hold.")
    max_rank: PositiveInt = Field(64, description="Each resident adapter has room for this rank.")

    @property
    def enabled(self) -> bool:
        return bool(self.adapters or self.folder)


class DiskSettings(Section):
    path: FileName | None = Field(
        None, min_length=1, description="A folder for the [disk tier](tiers.md#disk), or none."
    )
    gb: PositiveFloat | None = Field(
        None,
        description="In GiB, for all who share the folder. By default the size that the folder was "
        "last given, or 16.",
    )
    lifetime_s: PositiveFloat | None = Field(
        None, description="How long an entry may last after it was written. By default for ever."
    )

    @model_validator(mode="after")
    def _has_a_folder(self) -> Self:
        if self.path is None and (self.lifetime_s or self.gb not in (None, 16)):  # 16 says nothing
            raise ValueError("gb and lifetime_s need a path, which turns the disk tier on")
        return self


class EngineSettings(Checkpointed):
    quantization: Annotated[str, StringConstraints(to_lower=True)] | None = Field(
        None, description="`q8_0` or `q4_0` [quantises the weights](quantisation.md) as they load."
    )
    tensor_parallel_size: int = Field(
        1,
        ge=1,
        le=64,
        description="The processes, or ranks, that [share one worker's model](parallelism.md). "
        "Threads, CPUs, GPUs and cache sizes then count for each rank.",
    )
    cpu_products: Literal["float32", "bfloat16"] = Field(
        "float32",
        description="`bfloat16` [trades precision for speed](performance.md#bfloat16-products).",
    )
    batch_invariant: bool = Field(
        False,
        description="On a GPU, [the same bits in any batch](gpu.md#the-same-answer-in-any-batch).",
    )
    kv_cache_gb: PositiveFloat | None = Field(
        None, description="In GiB. By default 2 on the CPU, and what is left of the GPU's share."
    )
    state_cache_gb: PositiveFloat | None = Field(
        None,
        description="The part of that for [recurrent state](models.md#recurrent-state), if the "
        "model has any. By default half, or all if it has no attention.",
    )
    kv_host_gb: NonNegativeFloat = Field(
        0, description="In GiB. Each worker's [host tier](tiers.md#host), for evicted blocks."
    )
    kv_disk: DiskSettings = DiskSettings()
    kv_cache_dtype: Literal["auto", "float16", "bfloat16", "int8"] = Field(
        "auto", description="`int8` [holds about twice the tokens](models.md#8-bit-kv)."
    )
    gpu_memory_utilization: float = Field(
        0.9, gt=0, le=1, description="Of the worker's share of its GPU."
    )
    block_size: Literal[16, 32, 64, 128, 256] = Field(16, description="Tokens in a block of KV.")
    max_context_tokens: PositiveInt | None = Field(
        None, description="By default the model's own limit, or what the cache holds if less."
    )
    max_step_tokens: PositiveInt | None = Field(
        None, description="Tokens fed in one step. By default 512 on the CPU and 8,192 on a GPU."
    )
    max_running_sequences: PositiveInt = Field(
        256, description="In one batch. Each of a request's samples or beams counts."
    )
    max_mask_ms: PositiveFloat = Field(
        20, description="The CPU time that an output format may take for each token, on average."
    )
    speculation: SpeculationSettings = SpeculationSettings()
    graphs: GraphSettings = GraphSettings()
    lora: LoraSettings = LoraSettings()
    images: ImageSettings = ImageSettings()

    @field_validator("kv_cache_dtype", mode="before")
    @classmethod
    def _takes_vllm_names(cls, name: object) -> object:
        return "int8" if name in ("fp8", "int8_per_token_head") else name
