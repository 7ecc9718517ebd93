"""Reads and validates PEFT's LoRA files, for both routers and workers."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError
from safetensors import SafetensorError, deserialize

from .protocol.errors import InvalidRequest
from .protocol.requests import Adapter
from .protocol.worker_info import LoraTargets, TableTargets

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
TOKENIZER_FILE = "tokenizer.json"
_TOKENIZER_FILES = (
    TOKENIZER_FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
FILES = (CONFIG_FILE, WEIGHTS_FILE, *_TOKENIZER_FILES)  # all that may be read of a folder

_TENSOR = re.compile(
    r"base_model\.model\.(?P<path>(?:(?:model|text_model|language_model)\.)*"
    r"layers\.(?P<layer>0|[1-9]\d{0,5})\.(?P<module>[\w.]+))\.lora_[AB]\.weight"
)
_TABLE_TENSOR = re.compile(
    r"base_model\.model\.(?P<path>(?:(?:model|text_model|language_model|backbone)\.)*"
    r"(?P<table>\w+))\.(?P<part>[\w.]+)"
)
INPUT_TABLE, OUTPUT_TABLE = "input", "output"
# Despite the word "delta" in its name, this tensor replaces the trained tokens' rows.
_TRAINED_ROWS = "token_adapter.trainable_tokens_delta"
_LORA_PARTS = {
    INPUT_TABLE: ("lora_embedding_A", "lora_embedding_B"),
    OUTPUT_TABLE: ("lora_A.weight", "lora_B.weight"),
}
# PEFT may save a copy of the base model's table under these names. On loading, that copy replaces
# the model's table.
_BASE_PARTS = ("base_layer.weight", "token_adapter.base_layer.weight", "original_module.weight")
_WHOLE_TABLES = ("weight", "modules_to_save.weight", *_BASE_PARTS)
_TABLE_PARTS = (*_WHOLE_TABLES, _TRAINED_ROWS)
_FLOAT_TYPES = ("F32", "BF16", "F16")
_ACCEPTED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other initialisations change the base model's weights too.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora"),
}
_CHOOSE_MODULES = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
_FOR_TRAINING = ("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size")
_FOR_INITIALISING = tuple(
    f"{name}_config" for name in ("astra", "corda", "eva", "loftq", "lora_ga")
)
_NOTES = ("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type")
_WITHOUT_EFFECT = {*_CHOOSE_MODULES, *_FOR_TRAINING, *_FOR_INITIALISING, *_NOTES}


class AdapterError(ValueError):
    """An adapter is unusable. The message continues a sentence that starts with its name."""


@contextmanager
def refusing_request(adapter: Adapter) -> Iterator[None]:
    """Turns an `AdapterError` into the refusal of a request that uses `adapter`."""
    try:
        yield
    except AdapterError as error:
        raise InvalidRequest(f"The adapter {adapter.name!r} {error}.", "model") from None


@dataclass(frozen=True, slots=True)
class LoraModule:
    """The LoRA weights of one linear layer, which add `x @ down.T @ up.T * scaling`.

    Each tensor is a dict of `dtype`, `shape` and `data`, as safetensors deserializes it.
    """

    layer: int  # -1 for the embeddings and the output layer
    name: str
    scaling: float
    down: dict[str, Any]
    up: dict[str, Any]


@dataclass(frozen=True, slots=True)
class TableChange:
    """What an adapter does to the input embeddings or to the output layer, in this order."""

    table: dict[str, Any] | None  # [tokens, hidden size]; it replaces the model's
    trained: tuple[list[int], dict[str, Any]] | None  # token ids, and the rows that they get
    lora: LoraModule | None


class _Options(BaseModel):
    """The options of `adapter_config.json` that affect the answers."""

    model_config = ConfigDict(allow_inf_nan=False)

    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}
    modules_to_save: list[str] = []
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] = []
    ensure_weight_tying: bool = False

    def of(self, path: str, max_rank: int) -> tuple[int, float]:
        """Returns the rank and scaling of the module at `path`."""
        rank = int(_first_match(self.rank_pattern, path, self.r))
        if rank > max_rank:
            raise AdapterError(f"has rank {rank} at {path}, above lora.max_rank, {max_rank}")
        alpha = _first_match(self.alpha_pattern, path, self.lora_alpha)
        return rank, alpha / (rank**0.5 if self.use_rslora else rank)


@dataclass(frozen=True, slots=True)
class AdapterFiles:
    """An adapter's files, read once so that the digest covers the bytes that are used."""

    config: bytes
    weights: bytes
    tokenizer: Mapping[str, bytes] = field(default_factory=dict)  # by file name; empty if none

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Reads the folder's tokenizer too if the adapter changes the embeddings or `lm_head`.

        Trainers save a tokenizer beside every adapter, but no other kind can have new tokens.
        """
        config = _read(folder / CONFIG_FILE)
        weights = _read(folder / WEIGHTS_FILE)
        present = [name for name in _TOKENIZER_FILES if (folder / name).is_file()]
        if not present or not _table_tensors(weights):
            return cls(config, weights)
        if TOKENIZER_FILE not in present:
            raise AdapterError(f"has {present[0]} but no {TOKENIZER_FILE}; save a fast tokenizer")
        return cls(config, weights, {name: _read(folder / name) for name in present})

    @classmethod
    def read_unchanged(cls, folder: Path, digest: bytes) -> Self:
        """Reads an adapter that was loaded earlier, unless its files no longer have `digest`."""
        files = cls.read(folder)
        if files.digest() != digest:
            raise AdapterError("has changed on disk since it was loaded; load it again")
        return files

    def adapter(self, name: str, folder: Path) -> Adapter:
        """Returns what a request carries to use these files, which were read from `folder`."""
        return Adapter(name, self.digest(), str(folder), own_tokenizer=bool(self.tokenizer))

    def num_tokens(self) -> int:
        """Returns one more than the highest token id for which the adapter has a row, or 0."""
        indices = _read_options(self.config).trainable_token_indices
        trained = indices.values() if isinstance(indices, dict) else [indices]
        tables = [shape for part, shape in _table_tensors(self.weights) if part in _WHOLE_TABLES]
        counts = [1 + max(ids) for ids in trained if ids] + [shape[0] for shape in tables if shape]
        return max(counts, default=0)

    def digest(self) -> bytes:
        """Returns the SHA-256 that identifies the adapter, whatever its name or path."""
        parts = [self.config, self.weights]
        for name, content in self.tokenizer.items():
            parts += [name.encode(), content]
        return sha256(b"".join(sha256(part).digest() for part in parts)).digest()

    def modules(self, targets: LoraTargets) -> list[LoraModule]:
        """Checks the whole adapter, and returns the modules that are inside the layers."""
        return self.parse(targets)[0]

    def parse(self, targets: LoraTargets) -> tuple[list[LoraModule], dict[str, TableChange]]:
        """Parses the adapter, and refuses whatever would make the answers differ from PEFT's.

        Returns its modules inside the layers, and its changes to `INPUT_TABLE` and `OUTPUT_TABLE`.
        """
        options = _read_options(self.config)
        tensors = _deserialize(self.weights)
        if not tensors:
            raise AdapterError(f"has no tensors in {WEIGHTS_FILE}")
        changes = {}
        if targets.tables:
            changes = _TableReader(tensors, options, targets.tables, targets.max_rank).changes()
        modules = list(_modules(tensors, options, targets))
        if targets.tables and changes:
            self._check_new_tokens(changes.get(INPUT_TABLE), targets.tables)
        return modules, changes

    def _check_new_tokens(self, inputs: TableChange | None, tables: TableTargets) -> None:
        """Refuses tokens beyond the model's, unless they fit and have embeddings and text."""
        num_tokens = self.num_tokens()
        added = num_tokens - tables.vocabulary
        if added <= 0:
            return
        what = f"adds {added} tokens to the model's {tables.vocabulary}"
        if added > tables.spare_tokens:
            raise AdapterError(
                f"{what}, but there is room for {tables.spare_tokens}; lora.extra_vocab_size sets "
                "that, except in a model with per-layer embeddings, which has none"
            )
        missing = set(range(tables.vocabulary, num_tokens))
        if inputs and inputs.table:
            missing.difference_update(range(inputs.table["shape"][0]))
        if inputs and inputs.trained:
            missing.difference_update(inputs.trained[0])
        if missing:
            raise AdapterError(
                f"{what}, but has no embedding for token {min(missing)}; save it with "
                "save_embedding_layers=True"
            )
        if not self.tokenizer:
            raise AdapterError(f"{what}, but has no {TOKENIZER_FILE}; save its tokenizer beside it")


def _deserialize(weights: bytes) -> dict[str, dict[str, Any]]:
    try:
        return dict(deserialize(weights))
    except SafetensorError as error:
        raise AdapterError(f"has an unreadable {WEIGHTS_FILE}: {error}") from None


def _table_tensors(weights: bytes) -> list[tuple[str, list[int]]]:
    """Returns the part's name and the shape of each tensor of the embeddings or `lm_head`."""
    parts = {*_TABLE_PARTS, *_LORA_PARTS[INPUT_TABLE], *_LORA_PARTS[OUTPUT_TABLE]}
    return [
        (match["part"], tensor["shape"])
        for name, tensor in _deserialize(weights).items()
        if (match := _TABLE_TENSOR.fullmatch(name)) and match["part"] in parts
    ]


def _read(file: Path) -> bytes:
    try:
        if not file.is_file():
            raise AdapterError(f"has no {file.name}; give a folder that PEFT saved as safetensors")
        return file.read_bytes()
    except OSError as error:
        raise AdapterError(f"has an unreadable {file.name}: {error.strerror}") from None


def _read_options(config: bytes) -> _Options:
    """Parses the config. An unknown option is refused unless it is empty or false."""
    try:
        options = json.loads(config)
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"has an {CONFIG_FILE} that is not valid JSON: {error}") from None
    if not isinstance(options, dict):
        raise AdapterError(f"has an {CONFIG_FILE} that is not a JSON object")
    options = {name: value for name, value in options.items() if value is not None}
    for name, value in ({"peft_type": None} | options).items():
        if name in _ACCEPTED and value not in _ACCEPTED[name]:
            accepted = ", ".join(map(json.dumps, _ACCEPTED[name]))
            raise AdapterError(f"sets {name} to {json.dumps(value):.80}; supported: {accepted}")
        if value and name not in {*_ACCEPTED, *_WITHOUT_EFFECT, *_Options.model_fields}:
            raise AdapterError(
                f"sets {name:.80} to {json.dumps(value):.80}, an option that is not supported; "
                "supported are LoRA and rsLoRA, with rank_pattern, alpha_pattern, "
                "modules_to_save and trainable_token_indices"
            )
    try:
        return _Options.model_validate(options)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise AdapterError(
            f"sets {where} to {json.dumps(first['input']):.80}: {first['msg'].lower()}"
        ) from None


class _TableReader:
    """Reads an adapter's changes to the input embeddings and the output layer.

    Both are tables with a row for each token. `end` names one of them, as `INPUT_TABLE` or
    `OUTPUT_TABLE`, and a `part` is what follows the table's path in a tensor's name.
    """

    def __init__(
        self,
        tensors: dict[str, dict[str, Any]],
        options: _Options,
        targets: TableTargets,
        max_rank: int,
    ) -> None:
        """Takes the tables' tensors out of `tensors`."""
        self._options = options
        self._targets = targets
        self._max_rank = max_rank
        self._tensors: dict[str, dict[str, Any]] = {}
        self._paths = {INPUT_TABLE: f"model.{targets.embeddings}", OUTPUT_TABLE: "lm_head"}
        self._parts: dict[str, set[str]] = {INPUT_TABLE: set(), OUTPUT_TABLE: set()}
        ends = {targets.embeddings: INPUT_TABLE, "lm_head": OUTPUT_TABLE}
        for match in filter(None, map(_TABLE_TENSOR.fullmatch, sorted(tensors))):
            end = ends.get(match["table"])
            if end and match["part"] in (*_TABLE_PARTS, *_LORA_PARTS[end]):
                # A tensor that reaches the same table by a second path stays in `tensors`, and is
                # later refused as unknown.
                if self._parts[end] and match["path"] != self._paths[end]:
                    continue
                self._paths[end] = match["path"]
                self._parts[end].add(match["part"])
                self._tensors[match[0]] = tensors.pop(match[0])

    def changes(self) -> dict[str, TableChange]:
        tied = self._targets.tied
        bases = {end: self._saved_base(end) for end in self._paths}
        if tied:  # the base model has one table, under both names
            bases = dict.fromkeys(bases, bases[OUTPUT_TABLE] or bases[INPUT_TABLE])
        tables = {
            end: self._table(end, "weight") if self._is_replaced(end) else base
            for end, base in bases.items()
        }
        trained = {end: self._trained(end) for end in self._paths}
        loras = {end: self._lora(end, tables[end]) for end in self._paths}
        if tied:
            trained[OUTPUT_TABLE] = trained[OUTPUT_TABLE] or trained[INPUT_TABLE]
        if tied and self._options.ensure_weight_tying:
            if self._is_replaced(INPUT_TABLE):
                tables[OUTPUT_TABLE] = tables[INPUT_TABLE]
            if loras[INPUT_TABLE] and not loras[OUTPUT_TABLE]:
                raise AdapterError("sets ensure_weight_tying, but lacks lm_head.lora_A.weight")
        return {
            end: TableChange(tables[end], trained[end], loras[end])
            for end in self._paths
            if tables[end] or trained[end] or loras[end]
        }

    def _is_replaced(self, end: str) -> bool:
        return self._paths[end].endswith(tuple(self._options.modules_to_save))

    def _saved_base(self, end: str) -> dict[str, Any] | None:
        parts = _BASE_PARTS if self._is_replaced(end) else (*_BASE_PARTS, "weight")
        return next((self._table(end, part) for part in parts if part in self._parts[end]), None)

    def _table(self, end: str, part: str) -> dict[str, Any]:
        """Returns a whole table. A fine-tune may have added tokens, or dropped rows of padding."""
        name = f"{self._paths[end]}.{part}"
        vocabulary = self._targets.vocabulary
        shape = self._tensors.get(f"base_model.model.{name}", {}).get("shape")
        rows = shape[0] if shape and shape[0] else vocabulary
        return _tensor(self._tensors, name, [rows, self._targets.hidden_size])

    def _trained(self, end: str) -> tuple[list[int], dict[str, Any]] | None:
        path = self._paths[end]
        indices = self._options.trainable_token_indices
        if isinstance(indices, dict):
            ids = next((ids for name, ids in indices.items() if path.endswith(name)), [])
        else:
            ids = indices if end == INPUT_TABLE else []
        if _TRAINED_ROWS not in self._parts[end]:
            if not ids or (end == OUTPUT_TABLE and self._targets.tied and self._parts[INPUT_TABLE]):
                return None
        elif not ids and end == OUTPUT_TABLE and self._targets.tied:
            return None  # it repeats the input's rows
        limit = self._targets.vocabulary + self._targets.spare_tokens
        if not ids or len(set(ids)) < len(ids) or max(ids) >= limit:
            raise AdapterError(
                f"sets trainable_token_indices to {json.dumps(indices):.80}; for {path} it needs "
                f"distinct token ids below {limit}, the model's vocabulary and "
                "lora.extra_vocab_size together"
            )
        shape = [len(ids), self._targets.hidden_size]
        return ids, _tensor(self._tensors, f"{path}.{_TRAINED_ROWS}", shape)

    def _lora(self, end: str, table: dict[str, Any] | None) -> LoraModule | None:
        path = self._paths[end]
        down, up = _LORA_PARTS[end]
        if not self._parts[end] & {down, up}:
            return None
        rank, scale = self._options.of(path, self._max_rank)
        tokens = table["shape"][0] if table else self._targets.vocabulary
        sizes = (tokens, self._targets.hidden_size)
        inputs, outputs = sizes if end == INPUT_TABLE else sizes[::-1]
        return LoraModule(
            -1,
            path,
            scale,
            _tensor(self._tensors, f"{path}.{down}", [rank, inputs]),
            _tensor(self._tensors, f"{path}.{up}", [outputs, rank]),
        )


def _modules(
    tensors: dict[str, dict[str, Any]], options: _Options, targets: LoraTargets
) -> Iterator[LoraModule]:
    for path, layer, name in sorted({_locate(tensor, targets) for tensor in sorted(tensors)}):
        rank, scale = options.of(path, targets.max_rank)
        inputs, outputs = targets.layers[layer][name]
        down = _tensor(tensors, f"{path}.lora_A.weight", [rank, inputs])
        up = _tensor(tensors, f"{path}.lora_B.weight", [outputs, rank])
        yield LoraModule(layer, name, scale, down, up)


def _locate(tensor: str, targets: LoraTargets) -> tuple[str, int, str]:
    """Returns the module path, layer and module name of a tensor, or refuses the tensor."""
    match = _TENSOR.fullmatch(tensor)
    layers = dict(enumerate(targets.layers))
    if not match or match["module"] not in layers.get(int(match["layer"]), ()):
        modules = dict.fromkeys(name for layer in targets.layers for name in layer)
        raise AdapterError(
            f"holds {tensor:.200}; supported are lora_A and lora_B of {', '.join(modules)} "
            f"in the decoder's {len(layers)} layers"
            + (", and the embeddings and lm_head" if targets.tables else "")
        )
    return match["path"], int(match["layer"]), match["module"]


def _tensor(tensors: dict[str, dict[str, Any]], name: str, shape: list[int]) -> dict[str, Any]:
    tensor = tensors.get(f"base_model.model.{name}")
    if tensor is None:
        raise AdapterError(f"lacks {name}")
    if tensor["dtype"] not in _FLOAT_TYPES:
        raise AdapterError(f"has {name} in {tensor['dtype']}; supported: {', '.join(_FLOAT_TYPES)}")
    if tensor["shape"] != shape:
        raise AdapterError(
            f"has {name} of shape {tensor['shape']}, but this model and the rank in {CONFIG_FILE} "
            f"need {shape}"
        )
    return tensor


def _first_match(patterns: Mapping[str, float], path: str, default: float) -> float:
    """Returns the value of the first pattern that matches the last parts of a module's path."""
    for pattern, value in patterns.items():
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", path):
                return value
        except re.error as error:
            raise AdapterError(f"has the invalid pattern {pattern!r}: {error.msg}") from None
    return default
