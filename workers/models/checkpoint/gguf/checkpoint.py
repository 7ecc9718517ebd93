"""A GGUF file as a checkpoint: it alone gives the config, the tokenizer and the chat template."""

from dataclasses import dataclass, field
from functools import cached_property
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, Self

from .. import Checkpoint
from ..files import ModelError, first_line
from . import hub
from .families import read_config, read_sampling
from .file import GgufFile, Part, splits
from .tokenizer import build_tokenizer, end_token_ids

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerFast


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    file: GgufFile = field(kw_only=True)

    @classmethod
    def open(cls, model: str, revision: str | None = None, *, weights: bool = True) -> Self:
        """A file, any one of its splits, or `REPO:TYPE` on the hub."""
        path = Path(expanduser(model))
        if path.is_file() or ":" not in model:
            parts = [Part.at(path.with_name(name)) for name in splits(path.name)]
            return cls(model, path.parent, file=GgufFile(parts))
        repo, _, tag = model.partition(":")
        commit, parts = hub.fetch(repo, tag, revision, weights)
        return cls(model, Path(parts[0].name).parent, commit, file=GgufFile(parts))

    def _content_identity(self) -> str:
        return f"gguf@{self.file.digest()}"

    def _stored_config(self) -> dict:
        return read_config(self.file)

    @cached_property
    def quantisation(self) -> None:
        """Each tensor has a type of its own, whatever lies beside the file."""

    @cached_property
    def config(self) -> "PreTrainedConfig":
        from transformers import AutoConfig

        fields = self.raw_config
        try:
            return AutoConfig.for_model(**fields)
        except Exception as error:  # the validators raise several kinds
            raise ModelError(f"{self.file.name} has unusable keys: {first_line(error)}") from error

    @cached_property
    def generation_config(self) -> "GenerationConfig":
        from transformers import GenerationConfig

        return GenerationConfig(eos_token_id=end_token_ids(self.file), **read_sampling(self.file))

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerFast":
        return build_tokenizer(self.file)

    @cached_property
    def weight_files(self) -> list[Path]:
        return [Path(part.name) for part in self.file.parts]
