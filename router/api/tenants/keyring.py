"""The keys that are valid now. A change to their files takes effect without a restart."""

import hmac
import logging
import threading
import time
import weakref
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from ....configs.access import AccessSettings, Listing
from ....configs.tenants import TenantSettings, Terms
from ....workers.common.protocol.requests import Tenant
from .secret import new_secret

logger = logging.getLogger(__name__)

POLL_S = 0.5
_UNSETTLED_POLLS = 4  # after these, files that keep changing lose their removed keys anyway


@dataclass(frozen=True, slots=True)
class Member:
    tenant: Tenant
    salt: bytes
    terms: Terms


def digest(key: bytes) -> bytes:
    """Keys are looked up by this, so the time taken shows nothing of them."""
    return sha256(key).digest()


class Keys:
    """What is required follows the settings, so that a file which loses its keys opens nothing."""

    def __init__(self, listing: Listing, settings: AccessSettings, secret: bytes) -> None:
        tenants, admins = listing.tenants, listing.admins
        self.required = bool(tenants or settings.api_keys_file or settings.tenants_file)
        self.admin_required = bool(self.required or admins or settings.admin_key_file)
        self.members: dict[bytes, Member] = {}  # by digest
        for each in (*admins, *tenants):
            member = _member(each, settings.share_cache, secret)
            self.members |= dict.fromkeys(_digests(each), member)
        self.admins = {each for admin in admins for each in _digests(admin)}


class Keyring:
    """Making one raises `ConfigError` for a bad file. Later, a bad file can only lose keys.

    Keyrings with the same `secret` agree on the ids and salts of tenants that have no name.
    """

    def __init__(self, settings: AccessSettings, secret: bytes | None = None) -> None:
        self._settings = settings
        self._secret = secret or new_secret()
        self._seen = self._contents()
        self._taken: list[bytes | None] | None = self._seen
        self._unsettled_polls = 0
        self._take(settings.read())
        self.stale = False  # a file is missing, empty or wrong
        if settings.files:
            threading.Thread(target=_watch, args=[weakref.ref(self)], daemon=True).start()

    def refresh(self) -> None:
        """A new key counts once the files stay the same for a poll, so half a write adds none."""
        earlier, self._seen = self._seen, self._contents()
        if self._seen == earlier == self._taken:
            self._unsettled_polls = 0
            return
        if self._seen == earlier:
            listing = self._settings.reread(self._listing)
            if self._contents() == self._seen:
                self._reload(listing)
                return
        self._unsettled_polls += 1
        if self._unsettled_polls >= _UNSETTLED_POLLS:
            self._taken = None
            self._take(self._settings.without_removed_keys(self._listing))

    def _reload(self, listing: Listing) -> None:
        self._take(listing)
        self._taken = self._seen
        self._unsettled_polls = 0
        self.stale = bool(listing.errors)
        for error in listing.errors:
            logger.error("%s. Only its earlier keys that it still holds are valid.", error)
        logger.warning("The keys were reloaded: there are %d.", len(self.keys.members))

    def _take(self, listing: Listing) -> None:
        for warning in listing.warnings:
            logger.warning("%s", warning)
        self._listing = listing
        self.keys = Keys(listing, self._settings, self._secret)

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


def _member(settings: TenantSettings, share_cache: bool, secret: bytes) -> Member:
    if settings.name:
        tenant_id, salt = settings.name, digest(f"tenant\n{settings.name}".encode())
    else:
        key = settings.keys[0].encode()
        tenant_id = hmac.digest(secret, key, sha256).hex()[:12]
        salt = hmac.digest(secret, b"salt\n" + key, sha256)  # no key holds a line break
    return Member(Tenant(tenant_id, settings.weight), b"" if share_cache else salt, settings)
