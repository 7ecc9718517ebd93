"""Settings of the models that are loaded while the server runs."""

from pydantic import Field, PositiveFloat

from .base import FileName, Section


class LoadingSettings(Section):
    """What `POST /models/load` may read, and how long a model may take to start."""

    folders: tuple[FileName, ...] | None = Field(
        None,
        description="A [loaded model](changing-models.md#what-a-load-may-read) names only paths "
        "inside these folders. By default its weights may lie anywhere.",
    )
    repositories: tuple[str, ...] | None = Field(
        None,
        description="A loaded model names only hub repositories that match one of these patterns, "
        "such as `Qwen/*`. By default it may name any.",
    )
    timeout_s: PositiveFloat = Field(
        600,
        description="A model has this many seconds to find room and start, when it is loaded "
        "or woken.",
    )
