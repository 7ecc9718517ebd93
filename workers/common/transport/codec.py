"""Turns messages into bytes and back, checking them against their annotations as they are read."""

import json
from functools import cache
from typing import Any

import msgspec
import numpy as np

from ..protocol.errors import RequestError

_ERRORS = {kind.status: kind for kind in RequestError.__subclasses__()}


def pack(message: object) -> bytes:
    """Encode a message as MessagePack, or as JSON if it holds what MessagePack cannot.

    That is a string with a lone surrogate, or an integer of more than 64 bits.
    """
    try:
        return _ENCODER.encode(message)
    except (UnicodeEncodeError, OverflowError):
        plain = msgspec.to_builtins(message, enc_hook=_to_plain, str_keys=True)
        return json.dumps(plain, ensure_ascii=False).encode(errors="surrogatepass")


def unpack(data: bytes | bytearray, kind: Any) -> Any:
    """Decode a message of the type `kind`, or raise `msgspec.ValidationError`."""
    if data.startswith(b"{"):  # No MessagePack map starts with this byte.
        return msgspec.convert(json.loads(data), kind, str_keys=True, dec_hook=_from_plain)
    return _decoder(kind).decode(data)


def _to_plain(value: Any) -> Any:
    """Convert a value of a type that msgspec does not know."""
    if isinstance(value, RequestError):
        return value.status, value.message, value.param
    if isinstance(value, np.ndarray):
        return value.shape, value.astype("<f4", casting="equiv", copy=False).tobytes()
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):  # an array of token ids, or a NumPy scalar
        return value.tolist()
    raise TypeError(f"a message cannot hold a {type(value).__name__}")


def _from_plain(kind: Any, plain: Any) -> Any:
    """Rebuild a `RequestError` or a float32 array, the two custom types in annotations."""
    if kind is RequestError:
        status, message, param = msgspec.convert(plain, tuple[int, str, str | None])
        return _ERRORS.get(status, RequestError)(message, param)
    shape, data = msgspec.convert(plain, tuple[list[int], bytes])
    return np.frombuffer(data, "<f4").reshape(shape)


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder:
    return msgspec.msgpack.Decoder(kind, dec_hook=_from_plain)


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_to_plain)
