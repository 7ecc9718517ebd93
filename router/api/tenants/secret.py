"""The secret from which an unnamed tenant's id and cache salt are derived.

A plain hash of a key would let anyone who reads a log, a metric or the disk tier test guesses.
"""

import logging
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from tempfile import NamedTemporaryFile

logger = logging.getLogger(__name__)

SECRET_VARIABLE = "PREFIXSERVE_TENANT_SECRET"


def new_secret() -> bytes:
    return secrets.token_hex(32).encode()


def load_secret(agree: Callable[[bytes], bytes]) -> bytes:
    """Return the secret from the environment, or else the saved one, or else a new one.

    `agree` takes this router's proposal and returns the one that all the routers use. The secret is
    saved, so that ids and the disk tier's entries outlast a restart.
    """
    if given := os.environ.get(SECRET_VARIABLE):
        return os.fsencode(given)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    file = cache / "prefixserve" / "tenant-secret"
    try:
        saved = file.read_bytes().strip()
    except OSError:
        saved = b""
    secret = agree(saved or new_secret())
    if not saved:
        _save(file, secret)
    return secret


def _save(file: Path, secret: bytes) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=file.parent, delete=False) as draft:  # only its owner may read
            draft.write(secret)
        Path(draft.name).replace(file)
    except OSError as error:
        logger.warning(
            "%s cannot be written (%s), so tenants without a name get new ids and an empty cache "
            "at the next start. Set $%s to keep them.",
            file,
            error.strerror,
            SECRET_VARIABLE,
        )
