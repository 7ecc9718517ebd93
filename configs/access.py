"""Settings for who may use the server, and the reading of keys from files and the environment."""

import codecs
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field, StringConstraints

from .base import FileName, Section
from .keys import ConfigError
from .tenants import TenantSettings, TenantsFile

API_KEYS_VARIABLE = "PREFIXSERVE_API_KEYS"
ADMIN_KEY_VARIABLE = "PREFIXSERVE_ADMIN_KEY"

HostName = Annotated[str, StringConstraints(pattern=r"^(\*|[\w.-]+)$", to_lower=True)]
Source = TypeVar("Source")


@dataclass(slots=True)
class KeyFiles:
    """The contents of all the key files at one time. No error or warning quotes a key."""

    tenants_file: TenantsFile = field(default_factory=TenantsFile, repr=False)
    api_keys_in_file: list[str] = field(default_factory=list, repr=False)
    admin_keys_in_file: list[str] = field(default_factory=list, repr=False)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # one for each file that was refused

    @property
    def tenants(self) -> list[TenantSettings]:
        """The owners of all API keys. A key that is also in `tenants_file` has its tenant there."""
        file = self.tenants_file
        owned = {key for tenant in file.tenants for key in tenant.keys}
        keys = _keys_in_variable(API_KEYS_VARIABLE) + self.api_keys_in_file
        return [*file.tenants, *(file.default_tenant(key) for key in keys if key not in owned)]

    @property
    def admins(self) -> list[TenantSettings]:
        """A tenant for each admin key, which can also call the inference routes."""
        keys = _keys_in_variable(ADMIN_KEY_VARIABLE) + self.admin_keys_in_file
        return [self.tenants_file.default_tenant(key) for key in keys]


class AccessSettings(Section):
    """Where the server's keys come from, and what a server without keys allows."""

    api_keys_file: FileName | None = Field(
        None,
        description="The file holds one API key a line, in addition to those in "
        f"${API_KEYS_VARIABLE}.",
    )
    admin_key_file: FileName | None = Field(
        None,
        description=f"The file holds one admin key a line, in addition to ${ADMIN_KEY_VARIABLE}.",
    )
    tenants_file: FileName | None = Field(
        None,
        description="The YAML file lists [tenants](tenants.md) with their names, keys, weights "
        "and limits.",
    )
    share_cache: bool = Field(
        False, description="If true, different tenants reuse each other's KV."
    )
    allowed_hosts: tuple[HostName, ...] = Field(
        (),
        description="A server without keys on loopback also answers to these [host "
        "names](operations.md#who-may-connect). `*` allows all.",
    )
    open_admin_routes: bool = Field(
        False,
        description="If true, a server without keys lets clients on other machines use the admin "
        "routes.",
    )

    @property
    def files(self) -> list[Path]:
        names = self.api_keys_file, self.admin_key_file, self.tenants_file
        return [Path(name) for name in names if name is not None]

    def api_keys(self) -> list[str]:
        return [key for tenant in self.read().tenants for key in tenant.keys]

    def admin_keys(self) -> list[str]:
        return [key for admin in self.read().admins for key in admin.keys]

    def exposure_warning(self, host: str | None) -> str | None:
        """Return a warning if a server that listens on `host` would be open to anyone."""
        if not host or is_loopback(host) or self.api_keys():
            return None
        return (
            f"The server listens on {host} with no API keys, so anyone who can reach it can use "
            f"it. Set ${API_KEYS_VARIABLE} or api.access.api_keys_file."
        )

    def read(self) -> KeyFiles:
        """Read all the key files. Raises `ConfigError` if one is missing, empty or invalid."""
        key_files = self.reread(KeyFiles())
        if key_files.errors:
            raise ConfigError(key_files.errors[0])
        return key_files

    def reread(self, earlier: KeyFiles) -> KeyFiles:
        """Read the key files again, and record any errors instead of raising them.

        An invalid file adds no key, and keeps only those of its earlier keys that its text still
        has.
        """
        key_files = self.without_removed_keys(earlier)

        def attempt(read: Callable[[str], Source], setting: str, otherwise: Source) -> Source:
            if (file := getattr(self, setting)) is None:
                return otherwise
            try:
                return read(file)
            except ConfigError as error:
                key_files.errors.append(str(error))
            except Exception as error:  # its message might quote a key
                cause = type(error).__name__
                key_files.errors.append(f"{setting} is {file!r}, which cannot be read: {cause}")
            return otherwise

        def keys_of(setting: str, otherwise: list[str]) -> list[str]:
            return attempt(partial(_read_keys, setting, key_files.warnings), setting, otherwise)

        key_files.tenants_file = attempt(TenantsFile.read, "tenants_file", key_files.tenants_file)
        key_files.api_keys_in_file = keys_of("api_keys_file", key_files.api_keys_in_file)
        key_files.admin_keys_in_file = keys_of("admin_key_file", key_files.admin_keys_in_file)
        if self.tenants_file is not None and not (key_files.tenants or key_files.errors):
            key_files.errors.append(f"tenants_file is {self.tenants_file!r}, which lists no tenant")
        return key_files

    def without_removed_keys(self, earlier: KeyFiles) -> KeyFiles:
        """Return `earlier` without the keys that have left their files, which may be invalid."""

        def still_listed(keys: list[str], file: str | None) -> list[str]:
            lines = {line.strip() for line in _text_of(file).splitlines()}
            return [key for key in keys if key in lines]

        return KeyFiles(
            earlier.tenants_file.with_keys_in(_text_of(self.tenants_file)),
            still_listed(earlier.api_keys_in_file, self.api_keys_file),
            still_listed(earlier.admin_keys_in_file, self.admin_key_file),
        )


def is_loopback(host: str) -> bool:
    """Return whether an address or a name can only mean this machine."""
    try:
        address = ip_address(host)
    except ValueError:
        return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _keys_in_variable(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def _text_of(file: str | None) -> str:
    """Return the file's text, or "" if it cannot be read."""
    try:
        data = Path(file).read_bytes() if file else b""
    except OSError:
        return ""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def _read_keys(setting: str, warnings: list[str], file: str) -> list[str]:
    """Return the keys in a file that has one a line, and add a warning for each suspect line."""
    where = f"{setting} is {file!r}"
    try:
        lines = [line.strip() for line in Path(file).read_text("utf-8-sig").splitlines()]
    except OSError as error:
        raise ConfigError(f"{where}, which cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{where}, which cannot be read; save it as UTF-8") from None
    listed = {
        number: line for number, line in enumerate(lines, 1) if line and not line.startswith("#")
    }
    if not listed:
        raise ConfigError(f"{where}, which holds no key; write one on each line")
    if "tenants:" in listed.values():  # or else that word would be a key
        raise ConfigError(f"{where}, which lists tenants; name it in tenants_file instead")
    for number, line in listed.items():
        if mistake := _likely_mistake(line):
            warnings.append(f"{file}, line {number}: the whole line is one key, {mistake}.")
    return list(listed.values())


def _likely_mistake(line: str) -> str | None:
    """Return the end of a warning if the line looks like something other than one key."""
    if re.search(r"\s#", line):
        return "with what follows the #; put a comment on a line of its own"
    if re.search(r"[,;\s]", line):
        return "with its commas, semicolons or spaces; put each key on a line of its own"
    if not (line.isascii() and line.isprintable()) or line[0] in "\"'":
        return "with its quotes, or its characters that are not printable ASCII"
    return None
