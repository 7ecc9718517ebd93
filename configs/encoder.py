"""Settings of one encoder: a model that embeds, reranks or classifies."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from .base import ServedSettings


class EncoderSettings(ServedSettings):
    """One encoder and its workers."""

    workers: PositiveInt = Field(
        1, description="The encoder has this many workers, each with a copy of the weights."
    )
    gpus_per_worker: PositiveFloat | None = Field(
        None, le=1, description="A worker that runs on a GPU reserves this share of it."
    )
    cpu_products: Literal["auto", "float32", "bfloat16"] = Field(
        "auto",
        description="The CPU's matmuls round their inputs to this type. For an encoder `auto` is "
        "`float32`. [`bfloat16`](embeddings.md#bfloat16-on-the-cpu) also needs `dtype: bfloat16`.",
    )
    max_length: PositiveInt = Field(
        512,
        description="Inputs are packed into streams of this many tokens. A longer input takes "
        "several.",
    )
    streams_per_batch: PositiveInt | None = Field(
        None,
        description="One forward pass takes this many streams. The default is 2 on the CPU and 32 "
        "on a GPU.",
    )
    max_context_tokens: int | None = Field(
        None,
        ge=8,
        description="An input has at most this many tokens. The default is the model's limit.",
    )
    truncate: bool = Field(
        False, description="If true, an input over the limit is cut. Otherwise it gets a 400."
    )
    max_waiting_requests: PositiveInt = Field(
        512,
        description="A router holds this many requests for each worker. Further ones get a 429.",
    )
    max_waiting_tokens: PositiveInt = Field(
        1_000_000, description="A request that would wait for more tokens than this gets a 429."
    )
