"""The files of weight updates. A worker keeps its own copy, because trainers delete theirs."""

import copy
import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..checkpoint import Checkpoint, GgufCheckpoint, ModelError
from ..checkpoint.files import INDEX
from ..checkpoint.gguf.file import split_names
from ..checkpoint.watch import FileWatch
from .safetensors import DTYPES, SafetensorsFiles

_SHARD_BYTES = 1 << 30
# Trainers change these fields of a config, and no layer reads them.
_IGNORED_FIELDS = {
    "_name_or_path",
    "architectures",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "pad_token_id",
    "transformers_version",
    "transformers.js_config",
    "use_cache",
}


def with_weights(served: Checkpoint, folder: Path) -> Checkpoint:
    """Return a checkpoint with the served config and tokenizer, and the weights in `folder`."""
    # A copy keeps the parts that were read at the start, whatever has become of their files.
    updated = copy.copy(served)
    saved: Checkpoint
    if isinstance(served, GgufCheckpoint):
        saved = _open_gguf(served, folder)
        vars(updated)["file"] = saved.file
    elif not folder.is_dir():
        raise ModelError(f"{folder} is not a folder on this worker's machine")
    else:
        saved = Checkpoint(str(folder), folder, overrides=served.overrides)
        if (folder / "config.json").is_file():
            _check_same_model(served, saved)
    vars(updated).pop("version", None)
    vars(updated).update(commit=None, weight_files=saved.weight_files, watch=saved.watch)
    saved.watch.add(saved.weight_files)
    return updated


def _open_gguf(served: GgufCheckpoint, path: Path) -> GgufCheckpoint:
    """Open a GGUF file, or the only one in a folder, whose tensors must be like the served ones."""
    if path.is_dir():
        files = [file for file in path.glob("*.gguf") if "mmproj" not in file.name.lower()]
        names = {split_names(file.name)[0] for file in files}
        if len(names) != 1:
            raise ModelError(
                f"model {served.name!r} is a GGUF file, so an update must be one too, but {path} "
                f"holds {len(names)}; convert and quantise the new weights, and name that file"
            )
        path /= names.pop()
    if not path.is_file():
        raise ModelError(f"{path} is not a file or a folder on this worker's machine")
    saved = replace(GgufCheckpoint.open(str(path)), overrides=served.overrides)
    _check_same_model(served, saved)
    ours, theirs = (
        {name: f"{tensor.type} {tensor.shape}" for name, tensor in each.file.tensors.items()}
        for each in (served, saved)
    )
    for name, _ in sorted(ours.items() ^ theirs.items()):
        raise ModelError(
            f"{path} has {name} as {theirs.get(name, 'absent')}, but the served model as "
            f"{ours.get(name, 'absent')}; an update can change only the weights' values"
        )
    return saved


def keep_copy(folder: Path, files: Sequence[Path], watch: FileWatch, target: Path) -> None:
    """Copy the weight `files` of `folder` to `target`, unless another worker has done so."""
    target.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    if not folder.is_dir():  # It is a GGUF file.
        folder = folder.parent
    unfinished = target.with_suffix(".partial")
    with FileLock(target.parent / "lock"):
        if target.exists():
            return
        try:
            for file in [*files, *folder.glob(INDEX)]:
                destination = unfinished / file.relative_to(folder)
                if not destination.resolve().is_relative_to(unfinished.resolve()):
                    raise ModelError(f"{folder / INDEX} names a file outside its folder")
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, destination)
            if changed := watch.changed():
                raise ModelError(f"{changed} changed while it was being read")
            unfinished.rename(target)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)


class TensorWriter:
    """Writes named tensors as a whole checkpoint. Those that are not given come from `current`."""

    def __init__(self, current: Checkpoint, folder: Path) -> None:
        if isinstance(current, GgufCheckpoint):
            raise ModelError(
                f"model {current.name!r} is a GGUF file, so it takes no tensors; update it from "
                "another GGUF file"
            )
        if current.quantisation:
            raise ModelError(
                f"model {current.name!r} is stored quantised, so it takes no tensors; update it "
                "from a folder"
            )
        self.folder = folder
        self._current = current
        self._stored = SafetensorsFiles(current)
        self._file_names: dict[str, str] = {}  # of the tensors that have been written
        self._unwritten: dict[str, Tensor] = {}
        self._unwritten_bytes = 0
        folder.mkdir(parents=True, mode=0o700)

    def add(self, name: str, tensor: Tensor) -> None:
        """Add one tensor, or raise `ModelError` if the model has none of that name and shape."""
        if name not in self._stored:
            if name == "lm_head.weight" and self._current.config.tie_word_embeddings:
                return  # A state dict lists the embeddings under both of their names.
            raise ModelError(f"model {self._current.name!r} has no tensor named {name!r:.200}")
        if name in self._file_names or name in self._unwritten:
            raise ModelError(f"the tensor {name} is given twice")
        with safe_open(self._stored.files[name], "pt") as tensors:
            shape = tuple(tensors.get_slice(name).get_shape())
        if tensor.shape != shape:
            raise ModelError(f"{name} has the shape {tuple(tensor.shape)}, but it must be {shape}")
        if tensor.dtype not in DTYPES.values():
            raise ModelError(f"{name} is {tensor.dtype}; use bfloat16, float16 or float32")
        # The caller may reuse the tensor's memory for the next one.
        self._append(name, tensor.detach().to("cpu", copy=True).contiguous())

    def add_all(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            self.add(name, tensor)

    def finish(self) -> None:
        """Add the model's other tensors, and write the index."""
        given = self._file_names.keys() | self._unwritten.keys()
        if not given:
            raise ModelError("the update has no tensors")
        for name in sorted(self._stored.files.keys() - given):
            tensor = self._stored.find(name)
            assert tensor is not None
            self._append(name, tensor)
        self._write_shard()
        if changed := self._current.watch.changed() if given != self._stored.files.keys() else None:
            raise ModelError(f"{changed} has changed since it was loaded; give every tensor")
        (self.folder / INDEX).write_text(json.dumps({"weight_map": self._file_names}))

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _append(self, name: str, tensor: Tensor) -> None:
        self._unwritten[name] = tensor
        self._unwritten_bytes += tensor.nbytes
        if self._unwritten_bytes > _SHARD_BYTES:
            self._write_shard()

    def _write_shard(self) -> None:
        if self._unwritten:
            file_name = f"model-{len(self._file_names):05}.safetensors"
            save_file(self._unwritten, self.folder / file_name)
            self._file_names |= dict.fromkeys(self._unwritten, file_name)
            self._unwritten = {}
            self._unwritten_bytes = 0


def _check_same_model(served: Checkpoint, saved: Checkpoint) -> None:
    """Refuse weights whose config describes another model, even if their shapes would fit."""
    ours = _fields(served.config.to_dict())
    theirs = _fields(saved.config.to_dict())
    for name in sorted(ours.keys() & theirs.keys() | {"quantization_config"}):
        if ours.get(name) != theirs.get(name):
            raise ModelError(
                f"{saved.name} has {name} {theirs.get(name)!r:.80}, but the served model has "
                f"{ours.get(name)!r:.80}; an update can change only the weights"
            )


def _fields(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _fields(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _IGNORED_FIELDS
    }
