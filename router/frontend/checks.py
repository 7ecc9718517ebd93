"""Checks that several routes make. Each names the field, the value and what is accepted."""

import reprlib
from collections.abc import Collection

from ...workers.protocol.errors import InvalidRequest

_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 80, 2


def shown(value: object) -> str:
    """A client's value for an error message, short whatever its size."""
    return _BRIEF.repr(value)


def check_bound(field: str, value: int, bound: int | None) -> None:
    if bound is not None and value > bound:
        raise InvalidRequest(f"{field} is {value}, but this server allows at most {bound}.", field)


def check_count(field: str, count: int, limit: int, unit: str = "items") -> None:
    if count > limit:
        raise InvalidRequest(
            f"{field} has {count} {unit}, but this server allows at most {limit}.", field
        )


def check_token_ids(field: str, ids: Collection[int], vocabulary: int) -> None:
    if ids and (min(ids) < 0 or max(ids) >= vocabulary):
        wrong = next(token for token in ids if not 0 <= token < vocabulary)
        raise InvalidRequest(
            f"{field} holds the token id {wrong}, but the model's ids are 0 to {vocabulary - 1}.",
            field,
        )
