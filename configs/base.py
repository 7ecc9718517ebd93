"""What every section of the settings has in common."""

from os.path import expanduser
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt

FileName = Annotated[str, AfterValidator(expanduser)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Checkpointed(Section):
    """A model, and where it runs."""

    model: str = Field(
        min_length=1, description="A Hugging Face hub name, a folder, a GGUF file or `REPO:TYPE`."
    )
    revision: str | None = Field(None, description="A branch, tag or commit on the hub.")
    hf_overrides: dict[str, Any] = Field({}, description="Replace fields of its `config.json`.")
    device: Literal["auto", "cuda", "cpu", "reference"] = Field(
        "auto", description="`auto` is `cuda` if there is a GPU, else `cpu`."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="Of the weights. `auto` is the checkpoint's own."
    )
    threads: PositiveInt | None = Field(None, description="For each worker on the CPU.")


class Served(Checkpointed):
    """The same, under the names that requests give."""

    served_model_name: str | None = Field(
        None, min_length=1, description="What requests call it. By default `model`."
    )
    aliases: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        (), description="Other names that requests may use. Responses give the first."
    )

    @property
    def name(self) -> str:
        return self.served_model_name or self.model
