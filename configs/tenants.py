"""Reads the tenants file. It holds secrets, so errors give positions and never quote it."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from .base import Section
from .keys import ConfigError
from .yaml_files import Loader, read

Limit = Annotated[int, Field(ge=1, le=10**15)]


class _TextLoader(Loader):
    """A YAML loader that keeps scalars as text, so that a key such as 0123 or 1e5 is unchanged."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [pair for pair in pairs if pair[0].endswith((":null", ":merge"))]
        for first, pairs in Loader.yaml_implicit_resolvers.items()
    }


class TenantLimits(Section):
    """A tenant's weight in fair scheduling, its rate limits and the models that it may use."""

    weight: float = Field(1, ge=0.001, le=1000)
    max_concurrent_requests: Limit | None = None
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    models: frozenset[str] | None = None  # served names, aliases and adapters; None is all

    @field_validator("models", mode="before")
    @classmethod
    def _is_a_list(cls, models: Any) -> Any:
        if models is None:  # an emptied list must not grant every model
            raise ValueError("it should be a list of names; write [] for none, or leave it out")
        return [models] if isinstance(models, str) else models


class TenantSettings(TenantLimits):
    """One tenant: its name, its API keys and its limits."""

    name: str | None = Field(None, min_length=1, max_length=64)
    keys: tuple[str, ...] = Field(min_length=1, repr=False)

    @field_validator("keys", mode="before")
    @classmethod
    def _one_or_several(cls, keys: Any) -> Any:
        return [keys] if isinstance(keys, str) else keys

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if not all(re.fullmatch(r"[!-~]+", key) and "," not in key for key in self.keys):
            raise ValueError(
                "a key is printable ASCII with no space or comma; write several as [one, two]"
            )
        if self.name is None and len(self.keys) > 1:
            raise ValueError("a tenant with several keys needs a name, which outlives them")
        if self.name and re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", self.name):
            raise ValueError("a name is one line of printable characters")
        return self


class TenantsFile(Section):
    """The contents of the tenants file."""

    version: int = Field(2, ge=1, le=2)  # Version 2 added `models`.
    defaults: TenantLimits = TenantLimits()  # These also apply to keys from the other sources.
    tenants: tuple[TenantSettings, ...] = ()

    @classmethod
    def read(cls, file: str) -> Self:
        """Read and validate the file, or raise a `ConfigError` that quotes no key."""
        try:
            content = read(Path(file), _TextLoader)
        except ConfigError as error:
            before, _, problem = str(error).partition(file)
            raise ConfigError(before + file + _without_secrets(problem)) from None
        try:
            return cls.model_validate({k: v for k, v in content.items() if v is not None})
        except ValidationError as error:
            raise ConfigError(f"{file}: {_explain(error.errors()[0])}") from None

    def default_tenant(self, key: str) -> TenantSettings:
        """Return an unnamed tenant with the default limits, for a key from another source."""
        return TenantSettings.model_construct(keys=(key,), **dict(self.defaults))

    def with_keys_in(self, text: str) -> Self:
        """Return a copy with only the keys that are whole words of `text`, outside comments.

        The text need not be valid YAML.
        """
        text = re.sub(r"(?<!\S)#.*", "", text)
        words = {*text.replace(",", " ").split(), *re.findall(r"""[^\s,\[\]{}'"]+""", text)}
        tenants = (
            each.model_copy(update={"keys": tuple(key for key in each.keys if key in words)})
            for each in self.tenants
        )
        return self.model_copy(update={"tenants": tuple(each for each in tenants if each.keys)})

    @field_validator("tenants")
    @classmethod
    def _with_defaults(cls, tenants: tuple[TenantSettings, ...], info: Any) -> Any:
        defaults = dict(info.data.get("defaults", ()))
        return tuple(
            each.model_copy(
                update={k: v for k, v in defaults.items() if k not in each.model_fields_set}
            )
            for each in tenants
        )

    @model_validator(mode="after")
    def _are_distinct(self) -> Self:
        names: dict[str, int] = {}
        keys: dict[str, int] = {}
        for number, tenant in enumerate(self.tenants, 1):
            if tenant.name:
                first = names.setdefault(tenant.name, number)
                if first != number:
                    raise ValueError(f"tenants {first} and {number} have the same name")
            for key in tenant.keys:
                first = keys.setdefault(key, number)
                if first != number:
                    raise ValueError(f"tenants {first} and {number} have a key in common")
        if exposed := [number for name, number in names.items() if name in keys]:
            raise ValueError(f"tenant {exposed[0]} has a key for its name, and names are logged")
        return self


_FIELDS = {*TenantsFile.model_fields, *TenantSettings.model_fields}


def _without_secrets(problem: str) -> str:
    """Blank out the names and aliases that a YAML error quotes, since they may be keys."""
    return re.sub(
        r"'([^'\s<]{2,})'", lambda found: found[0] if found[1] in _FIELDS else "'...'", problem
    )


def _explain(error: Mapping[str, Any]) -> str:
    """Reword one of pydantic's errors so that it gives its position and none of the input."""
    location = list(error["loc"])
    kind = error["type"]
    if kind in ("extra_forbidden", "invalid_key"):
        name = str(location.pop()).lower().replace("-", "_")
        section: type[Section]
        if location == ["defaults"]:
            section = TenantLimits
        elif location:
            section = TenantSettings
        else:
            section = TenantsFile
        known = list(section.model_fields)
        nearest = get_close_matches(name, known, 1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"known are {', '.join(known)}"
        problem = f"a field is unknown; {hint}"
    elif kind == "value_error":
        problem = str(error["ctx"]["error"])
    elif kind == "model_type":
        problem = "it should be fields and their values"
    else:
        problem = error["msg"].replace("valid tuple", "list").replace("valid frozenset", "list")
        problem = problem.replace("Input", "it")
        problem = problem.replace("Tuple", "it").replace("Field required", "it is required")
    if len(location) > 1 and location[0] == "tenants":
        location[:2] = [f"tenant {location[1] + 1}"]
    words = [part for part in location if isinstance(part, str)]
    return ": ".join(filter(None, (", ".join(words), problem)))
