"""The keys that are valid now. A change to their files takes effect without a restart."""

import logging
import threading
import time
import weakref
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from ....configs.access import AccessSettings, Listing
from ....configs.tenants import TenantSettings, Terms
from ....workers.protocol.requests import Tenant

logger = logging.getLogger(__name__)

POLL_S = 0.5


@dataclass(frozen=True, slots=True)
class Member:
    tenant: Tenant
    salt: bytes
    terms: Terms


def digest(key: bytes) -> bytes:
    """Keys are looked up by this, so the time taken shows nothing of them."""
    return sha256(key).digest()


class Keys:
    def __init__(self, listing: Listing, share_cache: bool) -> None:
        self.required = bool(listing.tenants)
        self.members: dict[bytes, Member] = {}  # by digest
        for settings in (*listing.admins, *listing.tenants):
            self.members |= dict.fromkeys(_digests(settings), _member(settings, share_cache))
        self.admins = {each for admin in listing.admins for each in _digests(admin)}


class Keyring:
    """Making one raises `ConfigError` for a bad file. Later, a bad file changes nothing."""

    def __init__(self, settings: AccessSettings) -> None:
        self._settings = settings
        self._seen = self._taken = self._contents()
        self.keys = self._read()
        self.stale = False  # the files hold something else, which was refused
        if settings.files:
            threading.Thread(target=_watch, args=[weakref.ref(self)], daemon=True).start()

    def refresh(self) -> None:
        """Files count once they have stayed the same for a poll, so half a write never does."""
        earlier, self._seen = self._seen, self._contents()
        if self._seen != earlier or self._seen == self._taken:
            return
        try:
            keys = self._read()
        except Exception as error:
            self._taken, self.stale = self._seen, True
            logger.error("The keys were not reloaded, and the old ones still hold: %s", error)
            return
        if self._contents() == self._seen:
            self._taken, self.keys, self.stale = self._seen, keys, False
            logger.warning("The keys were reloaded: there are %d.", len(keys.members))

    def _read(self) -> Keys:
        listing = self._settings.read()
        for warning in listing.warnings:
            logger.warning("%s", warning)
        return Keys(listing, self._settings.share_cache)

    def _contents(self) -> list[bytes | None]:
        return [_content(file) for file in self._settings.files]


def _content(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except OSError:
        return None


def _watch(reference: weakref.ref[Keyring]) -> None:
    while keyring := reference():
        keyring.refresh()
        del keyring
        time.sleep(POLL_S)


def _digests(settings: TenantSettings) -> list[bytes]:
    return [digest(key.encode()) for key in settings.keys]


def _member(settings: TenantSettings, share_cache: bool) -> Member:
    """No header can hold a line break, so no key has the salt of a name."""
    salt = digest(f"tenant\n{settings.name}".encode()) if settings.name else _digests(settings)[0]
    tenant = Tenant(settings.name or sha256(salt).hexdigest()[:12], settings.weight)
    return Member(tenant, b"" if share_cache else salt, settings)
