"""The base classes of the settings."""

from os.path import expanduser
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

FileName = Annotated[str, AfterValidator(expanduser)]


class Section(BaseModel):
    """A group of settings. It is immutable, and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class CheckpointSettings(Section):
    """The settings that name a checkpoint and the device that runs it."""

    model: str = Field(
        min_length=1,
        description="The model is a Hugging Face hub name, a folder, a GGUF file or `REPO:TYPE`.",
    )
    revision: str | None = Field(
        None, description="The model is loaded from this branch, tag or commit on the hub."
    )
    hf_overrides: dict[str, Any] = Field(
        {}, description="These values replace fields of the model's `config.json`."
    )
    device: Literal["auto", "cuda", "cpu", "reference"] = Field(
        "auto",
        description="The model runs on this back end. `auto` is `cuda` if there is a GPU, and "
        "otherwise `cpu`.",
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="The weights are loaded in this type. `auto` is the checkpoint's own."
    )
    threads: PositiveInt | None = Field(
        None, description="Each worker on the CPU uses this many threads."
    )


class ServedSettings(CheckpointSettings):
    """A checkpoint's settings, plus the names by which requests select it and when it runs."""

    served_model_name: str | None = Field(
        None,
        min_length=1,
        description="Requests call the model by this name. The default is `model`.",
    )
    aliases: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        (), description="Requests may also use these names. Responses always give the served name."
    )
    on_demand: bool = Field(
        False,
        description="If true, the workers [start at the first "
        "request](changing-models.md#on-demand), and may stop to make room for another model.",
    )
    idle_s: PositiveFloat | None = Field(
        None,
        description="Under `on_demand`, the workers stop after this many seconds without a "
        "request. By default they stay until their room is needed.",
    )

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @model_validator(mode="after")
    def _sleeps_only_on_demand(self) -> Self:
        if self.idle_s and not self.on_demand:
            raise ValueError("idle_s needs `on_demand: true`, which lets the model wake again")
        return self
