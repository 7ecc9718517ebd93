"""A model's files, from the hub, a folder or a GGUF file, for routers and workers alike.

Routers import this package, so it imports neither torch nor the kernels.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from huggingface_hub.errors import StrictDataclassError

from ....configs.base import CheckpointSettings
from ...common.protocol.version import FrontendVersion, ModelVersion
from . import hub
from .adapter_tokenizer import CACHED_TOKENIZERS, AdapterTokenizer, check_tokenizer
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
from .headers import Headers, read_headers
from .overrides import overridden
from .quantisation import Quantisation, read_quantisation
from .tokenizer import load_tokenizer
from .vision import NoVision, VisionFiles, read_vision
from .watch import FileWatch

# transformers imports torch, and the gguf package is slow to import and seldom needed. So each
# method imports what it needs of them when it is first called.
if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerFast

    from .gguf.file import GgufFile

__all__ = [
    "CACHED_TOKENIZERS",
    "AdapterTokenizer",
    "Checkpoint",
    "GgufCheckpoint",
    "ModelError",
    "NoVision",
    "VisionFiles",
    "check_tokenizer",
    "read_json",
]

# These model types ship their own code, which is the same as that of a type in transformers.
_MODEL_TYPE_ALIASES = {"kimi_k2": "deepseek_v3", "mimo": "qwen2"}


@dataclass(frozen=True)
class Checkpoint:
    """A model in the Hugging Face layout: a folder of JSON files and safetensors weights.

    Each part is read when it is first used. `GgufCheckpoint` reads the same parts from a GGUF file.
    """

    name: str  # the model as the user named it
    folder: Path  # holds the config, the tokenizer and any processor's files
    commit: str | None = None  # set if the model came from the hub
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)  # `hf_overrides`
    watch: FileWatch = field(default_factory=FileWatch, compare=False, repr=False)

    def __post_init__(self) -> None:
        self.watch.add(self._small_files())

    @staticmethod
    def of(settings: CheckpointSettings, *, weights: bool = True) -> "Checkpoint":
        """Open the model that `settings` names, with its revision and its config overrides."""
        opened = Checkpoint.open(settings.model, settings.revision, weights=weights)
        return replace(opened, overrides=settings.hf_overrides)

    @classmethod
    def open(cls, model: str, revision: str | None = None, *, weights: bool = True) -> "Checkpoint":
        """Open a folder, a GGUF file or a hub repository, without reading any weights.

        A model on the hub is downloaded if it is not cached. With `weights=False`, its weights are
        left out of the download.
        """
        folder = Path(expanduser(model))
        commit = None
        if not folder.is_dir():
            if folder.is_file() or model.endswith(".gguf") or ":" in model:
                return GgufCheckpoint.open(model, revision, weights=weights)
            folder = hub.snapshot(model, revision, weights)
            commit = folder.name
        if not (folder / "config.json").is_file():
            gguf_files = ", ".join(sorted(file.name for file in folder.glob("*.gguf")))
            advice = ""
            if gguf_files:
                advice = f"; name one of its GGUF files: {gguf_files}"
            elif commit:
                advice = f"; if it holds GGUF files, add a type, as in {model}:Q4_K_M"
            raise ModelError(f"model {model!r} has no config.json{advice}")
        return cls(model, folder, commit)

    @cached_property
    def version(self) -> ModelVersion:
        """The model's version, which hashes all of its weights.

        Read it before loading the weights, and call `check_unchanged` afterwards.
        """
        files = self._all_weight_files()
        self.watch.add(files)
        return ModelVersion(self.frontend_version, digest_files(files))

    @cached_property
    def frontend_version(self) -> FrontendVersion:
        """The digests of the config and the tokenizer, which a router can take without weights."""

        def digests(paths: list[Path]) -> dict[str, str]:
            present = {path.relative_to(self.folder): path for path in paths if path.is_file()}
            return {name.as_posix(): digest_files([path]) for name, path in present.items()}

        return FrontendVersion(
            config=digest_value([self.raw_config, digests(config_files(self.folder))]),
            tokenizer=digest_value(digests(tokenizer_files(self.folder))),
        )

    def check_unchanged(self) -> None:
        """Raise `ModelError` if a file has changed since it was first read or hashed."""
        if path := self.watch.changed():
            raise ModelError(
                f"{path} changed while model {self.name!r} was being loaded; load it again once "
                "its files are complete"
            )

    @cached_property
    def raw_config(self) -> dict:
        """The config as a dictionary, with the overrides applied."""
        return overridden(self._stored_config(), self.overrides)

    @cached_property
    def quantisation(self) -> Quantisation | None:
        """The declared quantisation, if any. Raises `ModelError` for an unsupported kind."""
        file = self.folder / "hf_quant_config.json"
        modelopt_config = read_json(file) if file.is_file() else None
        return read_quantisation(self.name, self.raw_config, modelopt_config)

    @cached_property
    def config(self) -> "PreTrainedConfig":
        """The config as transformers builds it, with its defaults filled in."""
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
        """The contents of generation_config.json, or else what the model's config implies."""
        from transformers import GenerationConfig

        if (file := self.folder / "generation_config.json").is_file():
            return GenerationConfig.from_dict(read_json(file))
        return GenerationConfig.from_model_config(self.config)

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerFast":
        return load_tokenizer(self.name, self.folder)

    @cached_property
    def vision(self) -> VisionFiles | NoVision:
        """What the model needs for images, or else why it takes none."""
        if not self.raw_config.get("vision_config"):
            return NoVision()
        return read_vision(self.folder, self.config)

    @cached_property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The ids that end a generation: the tokenizer's first, then the generation config's."""
        listed = self.generation_config.eos_token_id
        ids = [self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        return tuple(token for token in dict.fromkeys(ids) if token is not None)

    @cached_property
    def weight_files(self) -> list[Path]:
        """The files that hold the model's tensors."""
        if shards := weight_map(self.folder).values():
            return sorted({self.folder / name for name in shards})
        if (single := self.folder / SINGLE_FILE).is_file():
            return [single]
        raise ModelError(f"model {self.name!r} has no model.safetensors, whole or sharded")

    def tensor_headers(self) -> Headers:
        """Return each safetensor's type and shape, from the hub if it is not downloaded."""
        names = hub.weight_file_names(self.folder) if self.commit else []
        if not all((self.folder / name).is_file() for name in names):
            return self._headers_on_hub
        return {
            name: each for file in self.weight_files for name, each in read_headers(file).items()
        }

    @cached_property
    def _headers_on_hub(self) -> Headers:
        assert self.commit
        return hub.tensor_headers(self.name, self.commit, self.folder)

    def _small_files(self) -> list[Path]:
        """Return the files other than weights that must not change while the model loads."""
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


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    """A GGUF file, whose metadata gives the config, the tokenizer and the chat template."""

    file: "GgufFile" = field(kw_only=True)
    projector: "GgufFile | None" = field(default=None, kw_only=True)  # the `mmproj` file

    @classmethod
    def open(cls, model: str, revision: str | None = None, *, weights: bool = True) -> Self:
        """Open a local file, given any one of its splits, or `REPO:TYPE` on the hub."""
        from .gguf.file import GgufFile, GgufSplit, split_names
        from .gguf.hub import fetch, fetch_projector
        from .gguf.projector import projector_beside

        path = Path(expanduser(model))
        if path.is_file() or ":" not in model:
            paths = [path.with_name(name) for name in split_names(path.name)]
            watch = FileWatch(paths)
            file = GgufFile([GgufSplit.at(split_path) for split_path in paths])
            projector = projector_beside(path, file)
            return cls(model, path.parent, watch=watch, file=file, projector=projector)
        repo, _, tag = model.partition(":")
        commit, splits = fetch(repo, tag, revision, weights)
        watch = FileWatch(Path(split.name) for split in splits)
        folder = Path(splits[0].name).parent
        file = GgufFile(splits)
        projector = fetch_projector(repo, commit, weights)
        return cls(model, folder, commit, watch=watch, file=file, projector=projector)

    @cached_property
    def frontend_version(self) -> FrontendVersion:
        """The digests of the header's keys, which a router reads without downloading the file."""
        metadata = self.file.metadata
        tokenizer = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
        config = {key: value for key, value in metadata.items() if key not in tokenizer}
        if self.projector:
            config["mmproj"] = self.projector.metadata
        return FrontendVersion(digest_value([config, self.overrides]), digest_value(tokenizer))

    @cached_property
    def vision(self) -> VisionFiles | NoVision:
        from .gguf.projector import read_projector

        if self.projector is None:
            return NoVision("no mmproj file was found beside it")
        return read_projector(self.projector, self.file, self.config, self.tokenizer)

    @cached_property
    def quantisation(self) -> None:
        """Always None: each tensor states its own type, and files beside this one are ignored."""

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

        from .gguf.families import read_sampling
        from .gguf.tokenizer import end_token_ids

        return GenerationConfig(eos_token_id=end_token_ids(self.file), **read_sampling(self.file))

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerFast":
        from .gguf.tokenizer import build_tokenizer

        return build_tokenizer(self.file)

    @cached_property
    def weight_files(self) -> list[Path]:
        return [Path(split.name) for split in self.file.parts]

    def _small_files(self) -> list[Path]:
        return []

    def _all_weight_files(self) -> list[Path]:
        return self.weight_files + ([Path(self.projector.name)] if self.projector else [])

    def _stored_config(self) -> dict:
        from .gguf.families import read_config

        return read_config(self.file)
