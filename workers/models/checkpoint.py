"""A model's files, from the Hugging Face hub or a folder."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

_WANTED = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors", "*/model.safetensors"]
_UNWANTED = ["onnx/*", "openvino/*", "original/*"]
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class ModelError(ValueError):
    """A model cannot be found, read or run."""


def read_json(path: Path) -> dict:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path

    @classmethod
    def open(cls, model: str, revision: str | None = None) -> Self:
        """Download the model if need be. Reads no weights."""
        folder = Path(model).expanduser()
        if not folder.is_dir():
            try:
                folder = Path(
                    snapshot_download(
                        model, revision=revision, allow_patterns=_WANTED, ignore_patterns=_UNWANTED
                    )
                )
            except (OSError, ValueError, HfHubHTTPError) as error:
                cause = str(error).strip().splitlines()[0]
                raise ModelError(
                    f"model {model!r} is not a folder, and the Hugging Face hub did not give it: "
                    f"{cause}"
                ) from error
        if not (folder / "config.json").is_file():
            raise ModelError(f"model {model!r} has no config.json")
        return cls(model, folder)

    @property
    def identity(self) -> str:
        """The same on every machine. A hub snapshot's folder is named after its commit."""
        return f"{self.name}@{self.folder.name}"

    @cached_property
    def raw_config(self) -> dict:
        return read_json(self.folder / "config.json")

    @cached_property
    def config(self) -> PreTrainedConfig:
        if quantisation := self.raw_config.get("quantization_config"):
            method = quantisation.get("quant_method", "unknown")
            raise ModelError(
                f"model {self.name!r} is quantised ({method}); "
                "supported weights are bfloat16, float16 and float32"
            )
        try:
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except (OSError, ValueError, KeyError) as error:
            cause = str(error).strip().splitlines()[0]
            raise ModelError(f"model {self.name!r} has an unusable config: {cause}") from error

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        if not isinstance(tokenizer, PreTrainedTokenizerFast):
            raise ModelError(f"model {self.name!r} needs a tokenizer.json")
        return tokenizer

    @cached_property
    def files(self) -> dict[str, Path]:
        """The file that holds each tensor."""
        index, single = (self.folder / f"model.safetensors{end}" for end in (".index.json", ""))
        if index.is_file():
            shards = sorted({self.folder / f for f in read_json(index)["weight_map"].values()})
        elif single.is_file():
            shards = [single]
        else:
            raise ModelError(f"model {self.name!r} has no model.safetensors, whole or sharded")
        files: dict[str, Path] = {}
        for shard in shards:
            try:
                with safe_open(shard, "pt") as tensors:
                    files |= dict.fromkeys(tensors.keys(), shard)
            except (OSError, SafetensorError) as error:
                raise ModelError(f"cannot read {shard}: {error}") from error
        return files

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def tensor(self, name: str) -> Tensor:
        """Each read maps the file anew, so a tensor's pages go when the tensor does."""
        if name not in self:
            raise ModelError(f"model {self.name!r} lacks the tensor {name}")
        with safe_open(self.files[name], "pt") as tensors:
            return tensors.get_tensor(name)

    def weight_dtype(self, setting: str = "auto") -> torch.dtype:
        """For `auto`, the type in which the checkpoint stores its word embeddings."""
        if setting != "auto":
            return getattr(torch, setting)
        names = [n for n in self.files if "embed_tokens" in n or "word_embeddings" in n]
        name = (names or list(self.files))[0]
        with safe_open(self.files[name], "pt") as tensors:
            stored = tensors.get_slice(name).get_dtype()
        if stored not in _DTYPES:
            raise ModelError(
                f"model {self.name!r} stores {stored} weights; supported are {', '.join(_DTYPES)}"
            )
        return _DTYPES[stored]
