"""TLS between this server's processes. It is on when Ray's is, and uses Ray's files.

Both sides must have a certificate from the cluster's authority. Names are not checked: the secrets
that follow tell which process has answered.
"""

import os
import ssl
from functools import lru_cache
from pathlib import Path

_FILES = "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT"


def context(*, server: bool) -> ssl.SSLContext | None:
    """Return the TLS context for one side of a connection, or None if TLS is off."""
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    files = [Path(os.environ.get(name, "")) for name in _FILES]
    for name, file in zip(_FILES, files, strict=True):
        if not file.is_file():
            raise ValueError(f"RAY_USE_TLS is on, but {name} is {os.environ.get(name)!r}, no file")
    return _context(server, *files, tuple(file.stat().st_mtime_ns for file in files))


@lru_cache(2)
def _context(
    server: bool, certificate: Path, key: Path, authority: Path, _mtimes: object
) -> ssl.SSLContext:
    """Build a context. `_mtimes` is only in the cache's key, so that renewed files are read."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    tls.minimum_version = ssl.TLSVersion.TLSv1_3
    tls.check_hostname = False
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain(certificate, key)
    tls.load_verify_locations(authority)
    if server:
        tls.num_tickets = 0
    return tls
