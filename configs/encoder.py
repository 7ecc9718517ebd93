"""Settings of one encoder: an embedding model, or a cross-encoder that reranks."""

from pydantic import Field, PositiveFloat, PositiveInt

from .base import Served


class EncoderSettings(Served):
    workers: PositiveInt = Field(1, description="Each holds a copy of the weights.")
    on_demand: bool = Field(False, description="Its workers start at its first request.")
    gpus_per_worker: PositiveFloat | None = Field(
        None, le=1, description="A worker's share of one GPU, when it runs on one."
    )
    max_length: PositiveInt = Field(
        512, description="Tokens in one packed stream. A longer input takes several."
    )
    streams_per_batch: PositiveInt | None = Field(
        None, description="Streams in one forward pass. By default 2 on the CPU and 32 on a GPU."
    )
    max_context_tokens: int | None = Field(
        None, ge=8, description="The longest input. By default the model's limit."
    )
    truncate: bool = Field(
        False, description="Cut an input that is over the model's limit, in place of a 400."
    )
    max_waiting_requests: PositiveInt = Field(
        512, description="What one router holds for each worker; then 429."
    )
    max_waiting_tokens: PositiveInt = Field(
        1_000_000, description="A request that would wait for more tokens than this gets a 429."
    )
