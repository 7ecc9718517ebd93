"""Makes sample requests from the `TypedDict`s with which the SDKs describe their requests."""

import collections.abc
import types
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, Required, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from typing_extensions import is_typeddict

ABSENT = object()
_SCHEMAS = [{"type": "object", "properties": {name: {"type": "string"}}} for name in "ab"]


@dataclass(frozen=True)
class Change:
    """Values that differ in one place, which `path` names. The first is the one to start from."""

    path: tuple[str, ...]
    values: list[Any]

    def within(self, step, wrap):
        return Change((*step, *self.path), [wrap(value) for value in self.values])


def _bare(kind):
    while get_origin(kind) in (Annotated, Required):
        kind = get_args(kind)[0]
    return kind


def _members(kind):
    """The alternatives of a type, without None and the classes of replies, which repeat them."""
    kind = _bare(kind)
    if get_origin(kind) in (Union, types.UnionType):
        return [member for each in get_args(kind) for member in _members(each)]
    is_reply = isinstance(kind, type) and issubclass(kind, BaseModel)
    return [] if is_reply or kind is type(None) else [kind]


def _element(kind):
    """The type of a list's elements, or None if `kind` is no list."""
    origin = get_origin(kind)
    is_list = origin in (list, collections.abc.Iterable, collections.abc.Sequence)
    return get_args(kind)[0] if is_list else None


@cache
def fields_of(shape):
    return get_type_hints(shape, include_extras=True)


def is_required(kind):
    while get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    return get_origin(kind) is Required


def _tag(shape):
    """The name of the field that tells this object from its alternatives, if there is one."""
    for name in ("type", "role"):
        kinds = _members(fields_of(shape).get(name, type(None)))
        if (
            kinds
            and get_origin(kinds[0]) is Literal
            and (name == "type" or len(get_args(kinds[0])) == 1)
        ):
            return name
    return None


def _leaves(kind):
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    if kind is object or get_origin(kind) is dict:
        return _SCHEMAS
    return {str: ["a", "b"], int: [1, 2], float: [0.25, 0.5], bool: [False, True]}.get(kind, [])


def least(kind):
    """The smallest value of a type."""
    kind = _members(kind)[0]
    if is_typeddict(kind):
        fields, tag = fields_of(kind), _tag(kind)
        return {n: least(k) for n, k in fields.items() if is_required(k) or n == tag}
    if element := _element(kind):
        return [least(element)]
    return _leaves(kind)[0]


def changes(kind, optional, enters):
    """Yields a `Change` for each object that a type allows, and for each field of those.

    `enters()` is asked after an object's own change, and says whether to walk its fields.
    """
    members = _members(kind)
    absent = [ABSENT] if optional else []
    if leaves := [value for member in members for value in _leaves(member)]:
        yield Change((), absent + leaves)
    for member in members:
        if element := _element(member):
            # A list of objects may be empty, so each object is compared with its absence.
            for change in changes(element, not _leaves(element) or optional, enters):
                yield change.within(
                    (),
                    lambda value: (
                        ABSENT
                        if value is ABSENT and optional
                        else []
                        if value is ABSENT
                        else [value]
                    ),
                )
        elif is_typeddict(member):
            yield from _object_changes(member, absent, enters)


def _object_changes(shape, absent, enters):
    start, tag = least(shape), _tag(shape)
    step = (f"<{start[tag]}>",) if tag else ()
    if step and absent:
        yield Change(step, [ABSENT, start])
        if not enters():
            return
    for name, kind in fields_of(shape).items():
        if name == tag:
            continue

        def with_field(value, name=name):
            return {n: v for n, v in (start | {name: value}).items() if v is not ABSENT}

        for change in changes(kind, not is_required(kind), enters):
            if len(change.values) > 1:
                yield change.within((*step, name), with_field)
