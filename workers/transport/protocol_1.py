"""Refusing a router of protocol 1 (prefixserve 0.1.0), which knows nothing of versions."""

from types import SimpleNamespace

from ..protocol.errors import Unavailable
from ..protocol.messages import VERSION
from .link import version_mismatch


def refused_address(worker_id: str) -> SimpleNamespace:
    """That router ignores errors, and refuses by name only a worker whose hashes differ.

    So this is just enough of an address, out of classes that it can unpickle, to fail that check.
    """
    return SimpleNamespace(
        worker_id=f"{worker_id} (protocol {VERSION}, not the router's 1)",
        fingerprint=b"",
        card=SimpleNamespace(identity=SimpleNamespace(block_size=1, prompt_hashes=repr)),
    )


def refusal(worker_id: str) -> Unavailable:
    return Unavailable(version_mismatch(worker_id, VERSION, 1))
