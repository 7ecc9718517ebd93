"""Settings of a model that takes images. Other models ignore them."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, StringConstraints

from .base import Section

Host = Annotated[
    str, StringConstraints(to_lower=True, pattern=r"^([\w.-]+|\[[0-9A-Fa-f:.]+\])(:\d{1,5})?$")
]


class ProcessorOptions(Section):
    """Overrides of the checkpoint's image processor, as in vLLM's `mm_processor_kwargs`."""

    min_pixels: PositiveInt | None = Field(
        None, description="Qwen's models enlarge an image to about this many pixels."
    )
    max_pixels: PositiveInt | None = Field(
        None, le=2**26, description="Qwen's models shrink an image to at most this many pixels."
    )
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] | None = Field(
        None, description="Gemma 4 scales an image to at most this many tokens."
    )


class ImageSettings(Section):
    """The limits on a request's images, and the cache of their features."""

    max_count: NonNegativeInt = Field(16, description="A request has at most this many images.")
    max_bytes: PositiveInt = Field(
        20 * 2**20, description="An image's file has at most this many bytes."
    )
    max_pixels: PositiveInt = Field(
        2**26, le=2**26, description="An image's width times its height is at most this."
    )
    max_tokens: PositiveInt | None = Field(
        None,
        description="Where a model's images vary in size, each is shrunk to at most this many "
        "tokens. By default only the model's own limit applies.",
    )
    processor: ProcessorOptions = Field(
        ProcessorOptions(), description="These override the checkpoint's image processor."
    )
    max_decoding_mb: PositiveInt = Field(
        512, description="Decoding an image may take this many MiB, as predicted from its header."
    )
    allowed_hosts: tuple[Host, ...] = Field(
        (),
        description="Images are fetched only from these hosts, each given as `HOST` or "
        "`HOST:PORT`.",
    )
    fetch_timeout_s: PositiveFloat = Field(
        10, description="All of a request's images must be fetched within this many seconds."
    )
    feature_cache_mb: NonNegativeInt = Field(
        256, description="A worker keeps this many MiB of the vision tower's latest outputs."
    )
