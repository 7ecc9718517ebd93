"""Builds a Serve config from a file, a model's name and `key=value` overrides."""

from collections.abc import Mapping, Sequence
from os.path import expanduser
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ...configs.encoder import EncoderSettings
from ...configs.keys import ConfigError, all_keys, parse, unknown_key
from ...configs.settings import ModelSettings, Settings
from ...configs.yaml_files import read

DEFAULT_CONFIG = Path(__file__).parents[2] / "configs" / "app.yaml"
IMPORT_PATH = "prefixserve.deploy.app:build"
_ADDRESS_KEYS = ["host", "port"]
_TOP_KEYS = [*_ADDRESS_KEYS, "http_options", *Settings.model_fields, *ModelSettings.model_fields]
_TLS_FILES = ["ssl_keyfile", "ssl_certfile", "ssl_ca_certs"]


def load(
    file: Path | None = None,
    model: str | None = None,
    overrides: Sequence[str] = (),
    keys: Mapping[str, Any] | None = None,
    encodes: bool = False,
) -> tuple[dict[str, Any], Settings]:
    """Return the Serve config, and the settings that are parsed from its `args`.

    `file` holds a Serve config or only its `args`, and the built-in config fills in the rest.
    `model` replaces the first model, and is moved to the encoders if `encodes` is set. `keys` come
    from flags, and a model's keys among them set only the first model. `overrides` are applied
    last.
    """
    config = read(DEFAULT_CONFIG)
    built_in_encoder = None if file else application(config)["args"]["encoders"][0]["model"]
    if file:
        content = read(file)
        if content.keys() & config.keys():
            http_options = content.get("http_options") or {}
            if isinstance(http_options, dict):
                content["http_options"] = config["http_options"] | http_options
            config = config | {"applications": None} | content
        else:
            application(config)["args"] = content
    args = application(config).setdefault("args", {})
    if not isinstance(args, dict):
        raise ConfigError(f"args is {args!r}, but should hold settings such as `models`")
    if model:
        _replace_model(args, model)
    for key, value in (keys or {}).items():
        of_model = key.partition(".")[0] in ModelSettings.model_fields
        if value is not None:
            _set(config, args, f"models.0.{key}" if of_model else key, value)
    for override in overrides:
        _override(config, args, override)
    if model:
        _place_model(args, encodes, built_in_encoder)
    if isinstance(http_options := config["http_options"], dict):
        for key in filter(http_options.get, _TLS_FILES):
            http_options[key] = expanduser(str(http_options[key]))
    return config, parse(Settings, args)


def is_setting(word: str) -> bool:
    """Return whether a command-line word is KEY=VALUE with a known top-level key."""
    key, equals, _ = word.partition("=")
    return bool(equals) and key.partition(".")[0] in _TOP_KEYS


def application(config: dict[str, Any]) -> dict[str, Any]:
    """Return prefixserve's entry among the Serve config's applications."""
    applications = config["applications"]
    if isinstance(applications, list):
        for entry in applications:
            if isinstance(entry, dict) and entry.get("import_path") == IMPORT_PATH:
                return entry
    raise ConfigError(f"`applications` must list one with `import_path: {IMPORT_PATH}`")


def _replace_model(args: dict[str, Any], model: str) -> None:
    """Make `model` the first model, and drop the keys that were specific to the old one."""
    args["models"] = args.get("models") or [{}]
    _assign(args, ["models", "0", "model"], model, "MODEL")
    for key in ("revision", "served_model_name", "aliases", "hf_overrides"):
        args["models"][0].pop(key, None)


def _place_model(args: dict[str, Any], encodes: bool, built_in_encoder: str | None) -> None:
    """Remove an encoder that MODEL makes redundant, and list MODEL as an encoder if it is one.

    MODEL is the first model. The redundant encoder is the same model under the same name, or the
    built-in config's encoder. If MODEL encodes, it inherits that encoder's settings, overridden by
    those of its own keys that an encoder has.
    """
    try:
        first = ModelSettings.model_validate(args["models"][0])
        encoders = [EncoderSettings.model_validate(each) for each in args.get("encoders") or ()]
    except (ValidationError, LookupError, TypeError):
        return  # parsing the whole config will name the key at fault
    inherited: dict[str, Any] = {}
    for index, encoder in enumerate(encoders):
        same_name = encoder.name in (first.name, *first.aliases)
        is_built_in = encoder.model == built_in_encoder
        if (same_name and encoder.model == first.model) or (is_built_in and (same_name or encodes)):
            inherited = args["encoders"].pop(index)
            break
    if encodes:
        model = args["models"].pop(0)
        kept = {key: model[key] for key in model.keys() & EncoderSettings.model_fields.keys()}
        args["encoders"] = [inherited | kept, *(args.get("encoders") or ())]


def _override(config: dict[str, Any], args: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise ConfigError(f"{override!r} is not of the form key=value")
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        value = text
    _set(config, args, key, text if key == "host" else value)


def _set(config: dict[str, Any], args: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in the HTTP options, the server's settings or every model's settings."""
    path = key.split(".")
    if path[0] in _ADDRESS_KEYS:
        _assign(config, ["http_options", *path], value, key)
    elif path[0] == "http_options":
        _assign(config, path, value, key)
    elif path[0] in Settings.model_fields:
        _assign(args, path, value, key)
    elif path[0] in ModelSettings.model_fields:
        _assign(args, ["models", *path], value, key)
    else:
        raise unknown_key("", path[0], _TOP_KEYS, [*all_keys(ModelSettings), *all_keys(Settings)])


def _assign(node: Any, path: list[str], value: Any, key: str) -> None:
    """Set `value` at `path`. In a list, a number picks one entry; without one, all are set."""
    name, *rest = path
    index: str | int = name
    if isinstance(node, list) and node and not name.isdecimal():
        for item in node:
            _assign(item, path, value, key)
        return
    if isinstance(node, list) and name.isdecimal() and int(name) < len(node):
        index = int(name)
    elif not isinstance(node, dict):
        raise ConfigError(f"cannot set {key}: there is no {name!r} in {node!r}")
    elif node.get(name) is None:
        node[name] = {}
    if rest:
        _assign(node[index], rest, value, key)
    else:
        node[index] = value
