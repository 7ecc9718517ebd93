"""Reads settings, and explains in one line what is wrong with them.

Here a *model* is a pydantic class, and a *section* is a model that is nested in another.
"""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

Model = TypeVar("Model", bound=BaseModel)


class ConfigError(ValueError):
    """The server cannot start as it is configured."""


def parse(model: type[Model], content: Any) -> Model:
    """Validate `content` as a `model`, or raise a `ConfigError` that names the first bad key."""
    _refuse_unknown_keys(model, content, model, "")
    try:
        return model.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            raise ConfigError(f"{key} is required") from None
        # A validator's own message is kept. A validator of the whole config has no key to name.
        if first["type"] == "value_error":
            raise ConfigError(f"{key}: {first['ctx']['error']}".removeprefix(": ")) from None
        # Pydantic's "Input should be a valid tuple" becomes "should be a list", as YAML calls it.
        wanted = first["msg"].replace("valid tuple", "list").removeprefix("Input ")
        raise ConfigError(f"{key or 'the config'} is {first['input']!r}, but {wanted}") from None


def all_keys(model: type[BaseModel]) -> Iterator[str]:
    """Yield every dotted key of `model`, sections included, without positions in lists."""
    for name, field in model.model_fields.items():
        yield name
        if section := section_of(field.annotation):
            yield from (f"{name}.{key}" for key in all_keys(section))


def section_of(annotation: Any) -> type[BaseModel] | None:
    """Return the section that a field holds, whether directly, optionally or in a list."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_of, get_args(annotation))), None)


def unknown_key(path: str, name: str, siblings: list[str], elsewhere: list[str]) -> ConfigError:
    """Return the error for an unknown key, with a suggestion.

    The suggestion is a similar key among its `siblings`, or the same key in another section, from
    `elsewhere`. `path` is the dotted prefix of `name`, such as "models.0.", or is empty.
    """
    spelling = name.lower().replace("-", "_")
    misplaced = [key for key in elsewhere if key.rpartition(".")[2] == spelling]
    nearest = (
        get_close_matches(spelling, siblings, 1, cutoff=0.8)
        or misplaced
        or get_close_matches(spelling, siblings, 1, cutoff=0.5)
    )
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"known here are {', '.join(siblings)}"
    return ConfigError(f"unknown key {path + name!r}; {hint}")


def _refuse_unknown_keys(model: type[BaseModel], content: Any, root: Any, path: str) -> None:
    """Raise for the first unknown key. `root` is the top model, whose keys are suggested too."""
    if isinstance(content, list | tuple):
        for position, item in enumerate(content):
            _refuse_unknown_keys(model, item, root, f"{path}{position}.")
    elif isinstance(content, Mapping):
        fields = model.model_fields
        for name, value in content.items():
            if name not in fields:
                raise unknown_key(path, str(name), list(fields), list(all_keys(root)))
            if section := section_of(fields[name].annotation):
                _refuse_unknown_keys(section, value, root, f"{path}{name}.")
