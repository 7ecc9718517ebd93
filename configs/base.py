"""What every section of the settings has in common."""

from os.path import expanduser
from typing import Annotated, Literal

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
    device: Literal["auto", "cuda", "cpu", "reference"] = Field(
        "auto", description="`auto` is `cuda` if there is a GPU, else `cpu`."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="Of the weights. `auto` is the checkpoint's own."
    )
    threads: PositiveInt | None = Field(None, description="For each worker on the CPU.")
