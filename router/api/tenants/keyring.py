"""The keys that are valid now. A change to their files takes effect without a restart."""

import hmac
import logging
import threading
import time
import weakref
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from ....configs.access import AccessSettings, KeyFiles
from ....configs.tenants import TenantLimits, TenantSettings
from ....workers.common.protocol.requests import Tenant
from .secret import new_secret

logger = logging.getLogger(__name__)

POLL_S = 0.5
# New keys wait until the files stop changing. Removed keys are revoked after this many polls even
# if the files are still changing.
_UNSETTLED_POLLS = 4


@dataclass(frozen=True, slots=True)
class KeyOwner:
    """The tenant that a key belongs to, with its cache salt and its limits."""

    tenant: Tenant
    salt: bytes
    limits: TenantLimits


def digest(key: bytes) -> bytes:
    """Hash a key. Keys are looked up by their digests, so timing reveals nothing about them."""
    return sha256(key).digest()


class ValidKeys:
    """The valid keys at one moment, by digest.

    Keys are required whenever the settings name a key file or a tenants file. So a file that loses
    all its keys does not open the server to everyone.
    """

    def __init__(self, key_files: KeyFiles, settings: AccessSettings, secret: bytes) -> None:
        tenants = key_files.tenants
        admins = key_files.admins
        self.required = bool(tenants or settings.api_keys_file or settings.tenants_file)
        self.admin_required = bool(self.required or admins or settings.admin_key_file)
        self.owners: dict[bytes, KeyOwner] = {}
        for tenant in (*admins, *tenants):
            owner = _owner(tenant, settings.share_cache, secret)
            self.owners |= dict.fromkeys(_digests(tenant), owner)
        self.admins = {key_digest for admin in admins for key_digest in _digests(admin)}
        lists = [each.limits.models for each in self.owners.values()]
        # The models that every tenant may see, or None if no tenant has a list.
        self.public_models: frozenset[str] | None = None
        if limited := [models for models in lists if models is not None]:
            self.public_models = frozenset.intersection(*limited)


class Keyring:
    """Keeps `keys` up to date with the key files, which a thread polls.

    The constructor raises `ConfigError` for a bad file. A file that goes bad later can only lose
    keys. Keyrings with the same `secret` agree on the ids and salts of tenants that have no name.
    """

    def __init__(self, settings: AccessSettings, secret: bytes | None = None) -> None:
        self._settings = settings
        self._secret = secret or new_secret()
        self._seen = self._contents()  # the files' bytes at the last poll
        self._taken: list[bytes | None] | None = self._seen  # the bytes that `keys` came from
        self._unsettled_polls = 0
        self._take(settings.read())
        self.stale = False  # true while a file is missing, empty or invalid
        if settings.files:
            threading.Thread(target=_watch, args=[weakref.ref(self)], daemon=True).start()

    def refresh(self) -> None:
        """Poll the files once, and reload the keys if they have changed.

        A new key counts only once the files stay the same for a poll, so a half-written file adds
        none.
        """
        earlier = self._seen
        self._seen = self._contents()
        if self._seen == earlier == self._taken:
            self._unsettled_polls = 0
            return
        if self._seen == earlier:
            key_files = self._settings.reread(self._key_files)
            if self._contents() == self._seen:
                self._reload(key_files)
                return
        self._unsettled_polls += 1
        if self._unsettled_polls >= _UNSETTLED_POLLS:
            self._taken = None
            self._take(self._settings.without_removed_keys(self._key_files))

    def _reload(self, key_files: KeyFiles) -> None:
        self._take(key_files)
        self._taken = self._seen
        self._unsettled_polls = 0
        self.stale = bool(key_files.errors)
        for error in key_files.errors:
            logger.error("%s. Only its earlier keys that it still holds are valid.", error)
        logger.warning("The keys were reloaded: there are %d.", len(self.keys.owners))

    def _take(self, key_files: KeyFiles) -> None:
        for warning in key_files.warnings:
            logger.warning("%s", warning)
        self._key_files = key_files
        self.keys = ValidKeys(key_files, self._settings, self._secret)

    def _contents(self) -> list[bytes | None]:
        return [_content(file) for file in self._settings.files]


def _content(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except OSError:
        return None


def _watch(reference: weakref.ref[Keyring]) -> None:
    """Poll until the keyring is garbage collected. No reference is held during the sleep."""
    while keyring := reference():
        keyring.refresh()
        del keyring
        time.sleep(POLL_S)


def _digests(settings: TenantSettings) -> list[bytes]:
    return [digest(key.encode()) for key in settings.keys]


def _owner(settings: TenantSettings, share_cache: bool, secret: bytes) -> KeyOwner:
    """Derive a tenant's id and cache salt from its name, or else from its key and the secret."""
    if settings.name:
        tenant_id = settings.name
        salt = digest(f"tenant\n{settings.name}".encode())
    else:
        key = settings.keys[0].encode()
        tenant_id = hmac.digest(secret, key, sha256).hex()[:12]
        salt = hmac.digest(secret, b"salt\n" + key, sha256)  # no key holds a line break
    return KeyOwner(Tenant(tenant_id, settings.weight), b"" if share_cache else salt, settings)
