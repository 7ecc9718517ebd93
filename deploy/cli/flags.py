"""Parses the arguments of `serve`: a model, KEY=VALUE settings, and vLLM's flags."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ...configs.keys import ConfigError
from ...configs.vllm.options import OPTIONS, ConfigKeys, IgnoredOption, Option, Takes
from .config import is_setting

SHORT_FLAGS = {
    "-ac": "attention_config",
    "-cc": "compilation_config",
    "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-O": "optimization_level",
    "-pp": "pipeline_parallel_size",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


@dataclass
class Arguments:
    """A parsed command line."""

    config: Path | None = None  # A config file in our own format.
    model: str | None = None
    overrides: list[str] = field(default_factory=list)  # each is KEY=VALUE
    keys: ConfigKeys = field(default_factory=dict)  # what the flags set
    api_keys: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # A line for each flag that has no effect.
    enable_lora: bool | None = None  # what it sets depends on the other `lora` settings
    encodes: bool | None = None  # whether a flag says that the model is an encoder

    def over(self, file: "Arguments") -> "Arguments":
        """Return these arguments merged over those from a vLLM config file."""
        return Arguments(
            model=self.model or file.model,
            overrides=file.overrides + self.overrides,
            keys=file.keys | self.keys,
            api_keys=self.api_keys or file.api_keys,
            notes=file.notes + self.notes,
            enable_lora=file.enable_lora if self.enable_lora is None else self.enable_lora,
            encodes=file.encodes if self.encodes is None else self.encodes,
        )


def _api_keys(keys: list[str]) -> ConfigKeys:
    if any(re.search(r"[\s,]|^$", key) for key in keys):
        raise ConfigError("a key has no comma or space; give several as separate words")
    return {"api_keys": keys}


def _kind_of_model(kind: str) -> ConfigKeys:
    if kind in ("auto", "none"):
        raise IgnoredOption("that is the default")
    return {"encodes": kind != "generate"}


FLAGS = OPTIONS | {
    "api_key": Option("texts", _api_keys, "`$PREFIXSERVE_API_KEYS`, as `$VLLM_API_KEY` does"),
    "model": Option("text", lambda name: {"model": name}, "`model`"),
    "enable_lora": Option(
        "switch",
        lambda enabled: {"enable_lora": enabled},
        "`lora.folder`, by default to the working directory",
    ),
    **dict.fromkeys(
        ("convert", "runner", "task"),
        Option(
            "text",
            _kind_of_model,
            "a model's files tell its kind, and a flag that contradicts them is refused",
            "has no effect",
        ),
    ),
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_long_name(word: str) -> str:
    """Return a word with any short flag written out, such as `-cc.mode=3` or `-O3`."""
    short, rest = re.split(r"(?=[.=]|$)", re.sub(r"^-O(?=\d)", "-O=", word), maxsplit=1)
    return flag_of(SHORT_FLAGS[short]) + rest if short in SHORT_FLAGS else word


def parse_arguments(words: Sequence[str]) -> Arguments:
    """Parse a command line. Raises one `ConfigError` that lists all the refused flags."""
    arguments = Arguments()
    refusals = []
    given: dict[str, Any] = {}
    for flag, values in _split(words):
        if not flag:
            _add_word(arguments, values[0])
            continue
        try:
            _add_flag(given, flag, values)
        except ConfigError as error:
            refusals.append(f"{flag}: {error}")
    for name in FLAGS:  # in the table's order, which decides between flags that set one key
        if name not in given:
            continue
        flag = flag_of(name)
        try:
            arguments.keys |= FLAGS[name].keys(given[name])
        except IgnoredOption as reason:
            arguments.notes.append(f"{flag} has no effect: {reason}")
        except ConfigError as error:
            refusals.append(f"{flag}: {error}")
    if refusals:
        raise ConfigError("\n  ".join(["these flags cannot be used:", *refusals]))
    arguments.api_keys = arguments.keys.pop("api_keys", [])
    arguments.enable_lora = arguments.keys.pop("enable_lora", None)
    arguments.encodes = arguments.keys.pop("encodes", None)
    if named := arguments.keys.pop("model", None):
        if arguments.model not in (None, named):
            raise ConfigError(f"--model is {named!r}, but MODEL is {arguments.model!r}; give one")
        arguments.model = named
    return arguments


def as_words(content: Mapping[str, Any]) -> list[str] | None:
    """Return the command line that a vLLM config file stands for, or None if the file is ours."""
    names = {str(key).replace("-", "_"): value for key, value in content.items()}
    if not any(name in FLAGS or name in ("host", "port") for name in names):
        return None
    if names.keys() & {"models", "encoders", "applications"}:
        return None
    words = []
    for name, value in names.items():
        if name in ("host", "port"):
            words.append(f"{name}={value}")
        elif isinstance(value, bool):
            words.append(f"--{'' if value else 'no-'}{name}")
        elif value is not None:
            takes_several = isinstance(value, list) and _takes(name) == "texts"
            items = value if takes_several else [value]
            words.append(f"--{name}")
            words += [item if isinstance(item, str) else json.dumps(item) for item in items]
    return words


def _split(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each flag with its values. Any other word is yielded with an empty flag."""
    rest = list(map(with_long_name, words))
    while rest:
        word = rest.pop(0)
        if not _is_flag(word):
            yield "", [word]
            continue
        flag, equals, attached = word.partition("=")
        values = [attached] if equals else []
        takes = _takes(_name(flag))
        if takes == "switch" or equals:
            max_values = 0
        elif takes == "texts":
            max_values = len(rest)
        else:
            max_values = 1
        while rest and len(values) < max_values and not (_is_flag(rest[0]) or is_setting(rest[0])):
            values.append(rest.pop(0))
        yield flag, values


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[a-zA-Z]", word))


def _name(flag: str) -> str:
    """Return the flag's name in `FLAGS`, without any `.member` of a JSON value.

    As in vLLM, the start of a name will do if no other starts so.
    """
    name = flag.lstrip("-").partition(".")[0].replace("-", "_")
    if name in FLAGS or not flag.startswith("--") or is_setting(f"{name}="):
        return name
    completions = [each for each in FLAGS if each.startswith(name)]
    return completions[0] if len(completions) == 1 else name


def _takes(name: str) -> Takes:
    if name in FLAGS:
        return FLAGS[name].takes
    return "switch" if name.startswith("no_") else "texts"


def _add_word(arguments: Arguments, word: str) -> None:
    """Take a word that is not a flag as the model, or as a KEY=VALUE override."""
    if re.match(r"[\w.-]+=", word) or arguments.model:
        arguments.overrides.append(word)
    else:
        arguments.model = word


def _add_flag(given: dict[str, Any], flag: str, values: list[str]) -> None:
    """Record the flag's parsed value in `given`, or raise `ConfigError`."""
    name = _name(flag)
    members = flag.split(".")[1:]
    positive = name.removeprefix("no_")
    if positive in FLAGS and _takes(positive) == "switch":
        if values:
            raise ConfigError(
                f"it takes no value; the opposite is --no-{positive}".replace("_", "-")
            )
        given[positive] = name == positive
    elif name not in FLAGS:
        raise ConfigError(_advice(name))
    elif not values:
        raise ConfigError("it needs a value")
    elif members and _takes(name) == "json":
        section = given.setdefault(name, {})
        for member in members[:-1]:
            section = section.setdefault(member, {})
        section[members[-1]] = _json_or_text(values[0])
    else:
        given[name] = _value(name, values)


def _value(name: str, values: list[str]) -> Any:
    match _takes(name):
        case "texts":
            return [_json(text) if text.startswith("{") else text for text in values]
        case "json":
            value = _json(values[0])
            kind = list if name == "allowed_origins" else dict
            if not isinstance(value, kind):
                raise ConfigError(
                    f"{values[0]!r} is not a JSON {'list' if kind is list else 'object'}"
                )
            return value
        case "size":
            return _size(values[0])
    return values[0]


def _size(text: str) -> int:
    """Parse a size as vLLM does: 8k is 8,000, 8K is 8,192, and `auto` is -1."""
    if text == "auto":
        return -1
    if not (match := re.fullmatch(r"(-?\d+(?:\.\d+)?)([kmgKMG]?)", text)):
        raise ConfigError(f"{text!r} is not a number such as 4096, 8k or 8K")
    return round(float(match[1]) * _UNITS[match[2]])


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{text!r} is not JSON: {error}") from None


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return text


def _advice(name: str) -> str:
    """Return what to tell the user about an unknown flag."""
    if is_setting(f"{name}="):
        return f"give it as {name}=VALUE"
    if nearest := get_close_matches(name, [*FLAGS, "host", "port", "config"], 1, cutoff=0.85):
        return f"did you mean --{nearest[0].replace('_', '-')}?"
    return "nothing here corresponds to it; leave it out, or see docs/configuration.md for our keys"
