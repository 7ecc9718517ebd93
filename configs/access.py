"""Who may use the server: the keys in the environment and in files, and their tenants."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import Field

from .base import FileName, Section
from .keys import ConfigError
from .tenants import TenantSettings, TenantsFile

API_KEYS_VARIABLE = "PREFIXSERVE_API_KEYS"
ADMIN_KEY_VARIABLE = "PREFIXSERVE_ADMIN_KEY"


@dataclass(slots=True)
class Listing:
    """What all the sources hold at one time. No error or warning repeats a key."""

    tenants: list[TenantSettings] = field(default_factory=list)  # one for each API key's owner
    admins: list[TenantSettings] = field(default_factory=list)  # the same for admin keys
    warnings: list[str] = field(default_factory=list)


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

    @property
    def files(self) -> list[Path]:
        names = self.api_keys_file, self.admin_key_file, self.tenants_file
        return [Path(name) for name in names if name is not None]

    def api_keys(self) -> list[str]:
        return [key for tenant in self.read().tenants for key in tenant.keys]

    def admin_keys(self) -> list[str]:
        return [key for admin in self.read().admins for key in admin.keys]

    def read(self) -> Listing:
        """A key that is also in `tenants_file` belongs to its tenant there."""
        listing = Listing()
        file = TenantsFile() if self.tenants_file is None else TenantsFile.read(self.tenants_file)
        owners = {key: tenant for tenant in file.tenants for key in tenant.keys}
        keys = _keys(API_KEYS_VARIABLE, "api_keys_file", self.api_keys_file, listing.warnings)
        listing.tenants = [*file.tenants, *(file.lone(key) for key in keys if key not in owners)]
        keys = _keys(ADMIN_KEY_VARIABLE, "admin_key_file", self.admin_key_file, listing.warnings)
        listing.admins = [file.lone(key) for key in keys]
        if self.tenants_file is not None and not listing.tenants:
            raise ConfigError(f"tenants_file is {self.tenants_file!r}, which lists no tenant")
        return listing


def _keys(variable: str, setting: str, file: str | None, warnings: list[str]) -> list[str]:
    keys = os.environ.get(variable, "").replace(",", " ").split()
    if file is None:
        return keys
    where = f"{setting} is {file!r}"
    try:
        lines = [line.strip() for line in Path(file).read_text("utf-8-sig").splitlines()]
    except OSError as error:
        raise ConfigError(f"{where}, which cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{where}, which cannot be read; save it as UTF-8") from None
    listed = {at: line for at, line in enumerate(lines, 1) if line and not line.startswith("#")}
    if not listed:  # or else an empty secret would open the server to all
        raise ConfigError(f"{where}, which holds no key; write one on each line")
    if "tenants:" in listed.values():  # or else that word would be a key
        raise ConfigError(f"{where}, which lists tenants; name it in tenants_file instead")
    for at, line in listed.items():
        if doubt := _doubt(line):
            warnings.append(f"{file}, line {at}: the whole line is one key, {doubt}.")
    return keys + list(listed.values())


def _doubt(line: str) -> str | None:
    if re.search(r"\s#", line):
        return "with what follows the #; put a comment on a line of its own"
    if re.search(r"[,;\s]", line):
        return "with its commas, semicolons or spaces; put each key on a line of its own"
    if not (line.isascii() and line.isprintable()) or line[0] in "\"'":
        return "with its quotes, or its characters that are not printable ASCII"
    return None
