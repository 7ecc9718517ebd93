"""A GGUF file as a checkpoint: it alone gives the config, the tokenizer and the chat template."""

from dataclasses import dataclass, field
from functools import cached_property
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ....common.protocol.version import FrontendVersion
from .. import Checkpoint
from ..digest import digest_value
from ..files import ModelError, first_line
from ..watch import FileWatch
from . import hub
from .families import read_config, read_sampling
from .file import GgufFile, GgufSplit, splits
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
            paths = [path.with_name(name) for name in splits(path.name)]
            watch = FileWatch(paths)
            file = GgufFile([GgufSplit.at(each) for each in paths])
            return cls(model, path.parent, watch=watch, file=file)
        repo, _, tag = model.partition(":")
        commit, parts = hub.fetch(repo, tag, revision, weights)
        watch = FileWatch(Path(part.name) for part in parts)
        return cls(model, Path(parts[0].name).parent, commit, watch=watch, file=GgufFile(parts))

    @cached_property
    def frontend_version(self) -> FrontendVersion:
        """From the header, which a router can read without downloading the file."""
        metadata = self.file.metadata
        tokenizer = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
        config = {key: value for key, value in metadata.items() if key not in tokenizer}
        return FrontendVersion(digest_value([config, self.overrides]), digest_value(tokenizer))

    def _small_files(self) -> list[Path]:
        return []

    def _all_weight_files(self) -> list[Path]:
        return self.weight_files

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
