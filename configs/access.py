"""Who may use the server: the keys in the environment and in files, and their tenants."""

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
class Listing:
    """What all the sources hold at one time. No error or warning repeats a key."""

    tenants_file: TenantsFile = field(default_factory=TenantsFile, repr=False)
    api_keys_in_file: list[str] = field(default_factory=list, repr=False)
    admin_keys_in_file: list[str] = field(default_factory=list, repr=False)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # one for each file that was refused

    @property
    def tenants(self) -> list[TenantSettings]:
        """The owners of the API keys. A key that is also in `tenants_file` has its tenant there."""
        file = self.tenants_file
        owned = {key for tenant in file.tenants for key in tenant.keys}
        keys = _keys_in_variable(API_KEYS_VARIABLE) + self.api_keys_in_file
        return [*file.tenants, *(file.lone(key) for key in keys if key not in owned)]

    @property
    def admins(self) -> list[TenantSettings]:
        keys = _keys_in_variable(ADMIN_KEY_VARIABLE) + self.admin_keys_in_file
        return [self.tenants_file.lone(key) for key in keys]


class AccessSettings(Section):
    api_keys_file: FileName | None = Field(
        None, description=f"One key a line. Adds to those in ${API_KEYS_VARIABLE}."
    )
    admin_key_file: FileName | None = Field(
        None, description=f"The same for admin keys and ${ADMIN_KEY_VARIABLE}."
    )
    tenants_file: FileName | None = Field(
        None, description="YAML: [tenants](tenants.md) with names, keys, weights and limits."
    )
    share_cache: bool = Field(False, description="Lets different tenants reuse each other's KV.")
    allowed_hosts: tuple[HostName, ...] = Field(
        (),
        description="Other [host names](operations.md#who-may-connect) that a server without keys "
        "answers to on loopback. `*` is all.",
    )
    open_admin_routes: bool = Field(
        False, description="Without keys, lets clients beyond loopback use the admin routes."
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
        """What to tell the operator of a server that listens on `host`, if anyone can use it."""
        if not host or is_loopback(host) or self.api_keys():
            return None
        return (
            f"The server listens on {host} with no API keys, so anyone who can reach it can use "
            f"it. Set ${API_KEYS_VARIABLE} or api.access.api_keys_file."
        )

    def read(self) -> Listing:
        """Raises `ConfigError` for a file that is missing, empty or wrong."""
        listing = self.reread(Listing())
        if listing.errors:
            raise ConfigError(listing.errors[0])
        return listing

    def reread(self, earlier: Listing) -> Listing:
        """A file that is refused adds no key, and keeps only its earlier keys that it still has."""
        listing = self.without_removed_keys(earlier)

        def attempt(read: Callable[[str], Source], setting: str, otherwise: Source) -> Source:
            if (file := getattr(self, setting)) is None:
                return otherwise
            try:
                return read(file)
            except ConfigError as error:
                listing.errors.append(str(error))
            except Exception as error:  # its message might quote a key
                cause = type(error).__name__
                listing.errors.append(f"{setting} is {file!r}, which cannot be read: {cause}")
            return otherwise

        def keys_of(setting: str, otherwise: list[str]) -> list[str]:
            return attempt(partial(_read_keys, setting, listing.warnings), setting, otherwise)

        listing.tenants_file = attempt(TenantsFile.read, "tenants_file", listing.tenants_file)
        listing.api_keys_in_file = keys_of("api_keys_file", listing.api_keys_in_file)
        listing.admin_keys_in_file = keys_of("admin_key_file", listing.admin_keys_in_file)
        if self.tenants_file is not None and not (listing.tenants or listing.errors):
            listing.errors.append(f"tenants_file is {self.tenants_file!r}, which lists no tenant")
        return listing

    def without_removed_keys(self, earlier: Listing) -> Listing:
        """Drops each key that its file no longer spells out. The files need not be valid."""

        def still_listed(keys: list[str], file: str | None) -> list[str]:
            lines = {line.strip() for line in _text_of(file).splitlines()}
            return [key for key in keys if key in lines]

        return Listing(
            earlier.tenants_file.with_keys_in(_text_of(self.tenants_file)),
            still_listed(earlier.api_keys_in_file, self.api_keys_file),
            still_listed(earlier.admin_keys_in_file, self.admin_key_file),
        )


def is_loopback(host: str) -> bool:
    """Whether an address or a name can only mean this machine."""
    try:
        address = ip_address(host)
    except ValueError:
        return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _keys_in_variable(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def _text_of(file: str | None) -> str:
    """Empty for a file that cannot be read."""
    try:
        data = Path(file).read_bytes() if file else b""
    except OSError:
        return ""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def _read_keys(setting: str, warnings: list[str], file: str) -> list[str]:
    where = f"{setting} is {file!r}"
    try:
        lines = [line.strip() for line in Path(file).read_text("utf-8-sig").splitlines()]
    except OSError as error:
        raise ConfigError(f"{where}, which cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{where}, which cannot be read; save it as UTF-8") from None
    listed = {at: line for at, line in enumerate(lines, 1) if line and not line.startswith("#")}
    if not listed:
        raise ConfigError(f"{where}, which holds no key; write one on each line")
    if "tenants:" in listed.values():  # or else that word would be a key
        raise ConfigError(f"{where}, which lists tenants; name it in tenants_file instead")
    for at, line in listed.items():
        if doubt := _doubt(line):
            warnings.append(f"{file}, line {at}: the whole line is one key, {doubt}.")
    return list(listed.values())


def _doubt(line: str) -> str | None:
    if re.search(r"\s#", line):
        return "with what follows the #; put a comment on a line of its own"
    if re.search(r"[,;\s]", line):
        return "with its commas, semicolons or spaces; put each key on a line of its own"
    if not (line.isascii() and line.isprintable()) or line[0] in "\"'":
        return "with its quotes, or its characters that are not printable ASCII"
    return None
