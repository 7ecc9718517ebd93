"""Keeps two servers off one port, while the routers of one server share it.

SO_REUSEPORT lets any process of the same user join a port. So a router first publishes a claim that
names its server, and listens only if it then sees no other server's claim. A claim is an abstract
Unix socket: like the port, it belongs to the network namespace and ends with its process.
"""

import re
import secrets
import socket
from pathlib import Path

_ANY_ADDRESS = ("0.0.0.0", "::")


def new_server_id() -> str:
    """Return a random id, for all the routers of one server to share."""
    return secrets.token_hex(8)


def claim_port(address: str, port: int, server_id: str) -> socket.socket:
    """Claim the port until the returned socket is closed, or raise `OSError` if it is taken.

    Two servers that claim a port at the same moment may both be refused.
    """
    claim = socket.socket(socket.AF_UNIX)
    claim.bind(f"\0prefixserve/{port}/{address}/{server_id}/{secrets.token_hex(8)}")
    if _claimants(address, port) - {server_id}:
        claim.close()
        raise OSError("another prefixserve server is using that port")
    return claim


def _claimants(address: str, port: int) -> set[str]:
    """Return the servers that claim this port, on this address or on one that overlaps it."""
    table = Path("/proc/net/unix").read_text(errors="replace")
    return {
        server
        for other, server in re.findall(rf"@prefixserve/{port}/([^/\s]+)/(\w+)/", table)
        if other == address or other in _ANY_ADDRESS or address in _ANY_ADDRESS
    }
