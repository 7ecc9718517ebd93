"""Reads the stored items that a request names."""

import re
from dataclasses import dataclass

from pydantic import TypeAdapter
from starlette.requests import Request as HttpRequest

from .....workers.common.protocol.errors import InvalidRequest, NotFound
from ....frontend.options.validation import shown
from ...context import context_of
from ...errors import TooLarge
from ...server.body import off_loop_if_large
from ..errors import PREVIOUS_NOT_FOUND
from .body import ResponseBody
from .items import Item, ItemReference
from .store import Found, ResponseStore, store_of

# An output item's id holds its response's, and its index in that response's `output`.
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})([0-9]{2,9})")
_ITEM: TypeAdapter[Item] = TypeAdapter(Item)


@dataclass(frozen=True, slots=True)
class StoredInput:
    """The stored items that a request names, as JSON text."""

    earlier: tuple[bytes, ...]  # the conversation up to `previous_response_id`
    referenced: dict[int, bytes]  # by the index of each reference in `input`

    def whole_history(self, body: ResponseBody) -> list[tuple[Item, str]]:
        """Return the items of the whole conversation, each with the field that brought it."""
        items = [(_ITEM.validate_json(text), "previous_response_id") for text in self.earlier]
        for index, item in enumerate(body.items()):
            text = self.referenced.get(index)
            items.append((_ITEM.validate_json(text) if text else item, f"input[{index}]"))
        return items

    def to_store(self, body: ResponseBody) -> tuple[bytes, ...]:
        """Return the same items as JSON text. They then outlive the responses that held them."""
        given = (
            self.referenced.get(index)
            or item.model_dump_json(by_alias=True, exclude_none=True).encode()
            for index, item in enumerate(body.items())
        )
        return (*self.earlier, *given)


async def read_stored_input(http: HttpRequest, body: ResponseBody) -> StoredInput:
    """Fetch what `previous_response_id` and each `item_reference` name, and count it as body."""
    store, tenant = store_of(http), http.state.tenant.id
    earlier: tuple[bytes, ...] = ()
    if id := body.previous_response_id:
        found = await store.read(tenant, [id], with_history=True)
        if id not in found:
            message = not_found(store, PREVIOUS_NOT_FOUND, id)
            raise InvalidRequest(message, "previous_response_id")
        earlier = found[id].history + found[id].output
    http.state.body_bytes += sum(map(len, earlier))
    references, response_ids = await off_loop_if_large(http, _references, body)
    referenced: dict[int, bytes] = {}
    if references:
        found = await store.read(tenant, response_ids)
        referenced = await off_loop_if_large(http, _output_items, store, found, references)
        http.state.body_bytes += sum(map(len, referenced.values()))
    if http.state.body_bytes > (limit := context_of(http).settings.limits.body_bytes):
        raise TooLarge(
            f"The body and the stored items that it names are larger than this server's limit of "
            f"{limit} bytes."
        )
    return StoredInput(earlier, referenced)


def _references(body: ResponseBody) -> tuple[dict[int, str], set[str]]:
    """Return the id of each reference by its index in `input`, and the ids of their responses."""
    references = {
        index: item.id for index, item in enumerate(body.items()) if isinstance(item, ItemReference)
    }
    return references, {_locate(id)[0] for id in references.values()}


def _output_items(
    store: ResponseStore, found: Found, references: dict[int, str]
) -> dict[int, bytes]:
    return {index: _output_item(store, found, id) for index, id in references.items()}


def _locate(item_id: str) -> tuple[str, int]:
    """Return the id of an item's response, and the item's index in it."""
    match = _ITEM_ID.fullmatch(item_id)
    return (ResponseBody.id_prefix + match[1], int(match[2])) if match else ("", 0)


def _output_item(store: ResponseStore, found: Found, item_id: str) -> bytes:
    response_id, index = _locate(item_id)
    if response_id not in found or index >= len(found[response_id].output):
        raise NotFound(not_found(store, "Item with id", item_id), "input")
    return found[response_id].output[index]


def not_found(store: ResponseStore, subject: str, id: str) -> str:
    """Return a message that starts as OpenAI's does."""
    cause = "It has expired, was deleted or was never stored."
    if not store.enabled:
        cause = "This server stores no responses."
    return f"{subject} {shown(id)} not found. {cause} Send the whole history in input."
