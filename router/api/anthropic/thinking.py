"""The signature of a thinking block, which carries the reasoning if the block is not to show it."""

from base64 import b64decode, b64encode
from contextlib import suppress

_UNSIGNED = "unsigned"  # clients drop a thinking block that has no signature
_OMITTED = "omitted:"


def signature_of(reasoning: str, omitted: bool) -> str:
    return _OMITTED + b64encode(reasoning.encode()).decode() if omitted else _UNSIGNED


def omitted_reasoning(signature: str | None) -> str:
    """Return the reasoning that one of this server's signatures carries, if any."""
    if signature and signature.startswith(_OMITTED):
        with suppress(ValueError):
            return b64decode(signature.removeprefix(_OMITTED)).decode()
    return ""
