"""A model's files, from the hub, a folder or a GGUF file, for routers and workers alike.

Routers import this package, so it imports neither torch nor the kernels.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub.errors import StrictDataclassError

from ....configs.base import Checkpointed
from ...common.protocol.version import FrontendVersion, ModelVersion
from . import hub
from .digest import digest_files, digest_value
from .files import (
    INDEX,
    SINGLE_FILE,
    ModelError,
    config_files,
    first_line,
    module_weight_files,
    read_json,
    tokenizer_files,
    weight_map,
)
from .overrides import overridden
from .quantisation import Quantisation, read_quantisation
from .tokenizer import load_tokenizer
from .watch import FileWatch

if TYPE_CHECKING:  # these import torch, so each property imports its own when it is first read
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerFast

__all__ = ["Checkpoint", "ModelError", "read_json"]

# Model types that ship their own code, which is that of a type that transformers knows.
_MODEL_TYPE_ALIASES = {"kimi_k2": "deepseek_v3"}


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path  # of the config, the tokenizer and any processor's files
    commit: str | None = None  # on the hub
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)  # of its config
    watch: FileWatch = field(default_factory=FileWatch, compare=False, repr=False)

    def __post_init__(self) -> None:
        self.watch.add(self._small_files())

    @staticmethod
    def of(settings: Checkpointed, *, weights: bool = True) -> "Checkpoint":
        opened = Checkpoint.open(settings.model, settings.revision, weights=weights)
        return replace(opened, overrides=settings.hf_overrides)

    @classmethod
    def open(cls, model: str, revision: str | None = None, *, weights: bool = True) -> "Checkpoint":
        """Download the model if need be, or all but its weights. Reads no weights."""
        folder, commit = Path(expanduser(model)), None
        if not folder.is_dir():
            if folder.is_file() or model.endswith(".gguf") or ":" in model:
                from .gguf.checkpoint import GgufCheckpoint

                return GgufCheckpoint.open(model, revision, weights=weights)
            folder = hub.snapshot(model, revision, weights)
            commit = folder.name
        if not (folder / "config.json").is_file():
            files = ", ".join(sorted(file.name for file in folder.glob("*.gguf")))
            advice = files and f"; name one of its GGUF files: {files}"
            if commit and not files:
                advice = f"; if it holds GGUF files, add a type, as in {model}:Q4_K_M"
            raise ModelError(f"model {model!r} has no config.json{advice}")
        return cls(model, folder, commit)

    @cached_property
    def version(self) -> ModelVersion:
        """Hashes all the weights. Read this before loading them, and `check_unchanged` after."""
        files = self._all_weight_files()
        self.watch.add(files)
        return ModelVersion(self.frontend_version, digest_files(files))

    @cached_property
    def frontend_version(self) -> FrontendVersion:
        def digests(paths: list[Path]) -> dict[str, str]:
            present = {path.relative_to(self.folder): path for path in paths if path.is_file()}
            return {name.as_posix(): digest_files([path]) for name, path in present.items()}

        return FrontendVersion(
            config=digest_value([self.raw_config, digests(config_files(self.folder))]),
            tokenizer=digest_value(digests(tokenizer_files(self.folder))),
        )

    def check_unchanged(self) -> None:
        """Raise unless all that has been read, the version included, came from the same files."""
        if path := self.watch.changed():
            raise ModelError(
                f"{path} changed while model {self.name!r} was being loaded; load it again once "
                "its files are complete"
            )

    @cached_property
    def raw_config(self) -> dict:
        return overridden(self._stored_config(), self.overrides)

    @cached_property
    def quantisation(self) -> Quantisation | None:
        """Raises `ModelError` for a kind that cannot be read."""
        file = self.folder / "hf_quant_config.json"
        of_modelopt = read_json(file) if file.is_file() else None
        return read_quantisation(self.name, self.raw_config, of_modelopt)

    @cached_property
    def config(self) -> "PreTrainedConfig":
        from transformers import AutoConfig

        try:
            if self.overrides or self._model_type_is_alias():
                return AutoConfig.for_model(**deepcopy(self.raw_config))
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except (OSError, ValueError, KeyError, StrictDataclassError) as error:
            cause = error.__context__  # such as a byte order mark, or a field's wrong type
            detail = f" ({first_line(cause)})" if isinstance(cause, TypeError | ValueError) else ""
            raise ModelError(
                f"model {self.name!r} has an unusable config: {first_line(error)}{detail}"
            ) from error

    @cached_property
    def generation_config(self) -> "GenerationConfig":
        """Without a file of its own, it is what the model's config implies."""
        from transformers import GenerationConfig

        if (file := self.folder / "generation_config.json").is_file():
            return GenerationConfig.from_dict(read_json(file))
        return GenerationConfig.from_model_config(self.config)

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerFast":
        return load_tokenizer(self.name, self.folder)

    @cached_property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The tokenizer's first, then the generation config's."""
        listed = self.generation_config.eos_token_id
        ids = [self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        return tuple(each for each in dict.fromkeys(ids) if each is not None)

    @cached_property
    def weight_files(self) -> list[Path]:
        if shards := weight_map(self.folder).values():
            return sorted({self.folder / name for name in shards})
        if (single := self.folder / SINGLE_FILE).is_file():
            return [single]
        raise ModelError(f"model {self.name!r} has no model.safetensors, whole or sharded")

    def _small_files(self) -> list[Path]:
        named = [self.folder / "config.json", self.folder / INDEX]
        return [*named, *config_files(self.folder), *tokenizer_files(self.folder)]

    def _all_weight_files(self) -> list[Path]:
        return [*self.weight_files, *module_weight_files(self.folder)]

    def _stored_config(self) -> dict:
        config = read_json(self.folder / "config.json")
        if self._model_type_is_alias():
            config["model_type"] = _MODEL_TYPE_ALIASES[config["model_type"]]
        return config

    def _model_type_is_alias(self) -> bool:
        return str(read_json(self.folder / "config.json").get("model_type")) in _MODEL_TYPE_ALIASES
