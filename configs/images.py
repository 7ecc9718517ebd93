"""Settings of a model that takes images. Other models ignore them."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, StringConstraints

from .base import Section

Host = Annotated[
    str, StringConstraints(to_lower=True, pattern=r"^([\w.-]+|\[[0-9A-Fa-f:.]+\])(:\d{1,5})?$")
]


class ImageSettings(Section):
    max_count: NonNegativeInt = Field(16, description="Images in one request.")
    max_bytes: PositiveInt = Field(20 * 2**20, description="Of one image's file.")
    max_pixels: PositiveInt = Field(2**26, le=2**26, description="One image's width times height.")
    max_decoding_mb: PositiveInt = Field(
        512, description="In MiB. The memory to decode one image, as its header predicts it."
    )
    allowed_hosts: tuple[Host, ...] = Field(
        (), description="Images are fetched only from these, each `HOST` or `HOST:PORT`."
    )
    fetch_timeout_s: PositiveFloat = Field(10, description="For all of one request's images.")
    feature_cache_mb: NonNegativeInt = Field(
        256, description="In MiB. What a worker keeps of the vision tower's latest results."
    )
