"""Reads a chat's images, and puts a note in place of a tool's image that cannot be read.

A client cannot take a tool's result back, so refusing one would fail every later turn too.
"""

from collections.abc import Awaitable, Callable, Collection

from ...workers.common.protocol.errors import InvalidRequest
from .conversation import Conversation, ImageUrl, Message, left_out_note, may_hold_attachments
from .images.files import ImageFile


async def read_images(
    conversation: Conversation,
    read: Callable[[dict[str, ImageUrl]], Awaitable[list[ImageFile]]],
    max_count: int,
) -> list[ImageFile]:
    """Returns the files of the conversation's images, and gives it notes for those left out.

    `read` raises `InvalidRequest` with the field of an image that it cannot read. Beyond
    `max_count` images, the oldest of the tools' are left out.
    """
    if not (urls := conversation.image_urls()):
        return []
    roles = [message.role for message in conversation.messages]
    of_tools = {
        field: (message_index, part_index)
        for field, (message_index, part_index) in conversation.image_positions().items()
        if may_hold_attachments(roles, message_index)
    }
    for field in list(of_tools)[: max(0, len(urls) - max_count)]:
        del urls[field]
    files: list[ImageFile] = []
    while urls and not files:
        try:
            files = await read(urls)
        except InvalidRequest as error:
            if error.param not in of_tools:
                raise
            del urls[error.param]
    if left_out := [position for field, position in of_tools.items() if field not in urls]:
        conversation.messages = _with_notes(conversation.messages, left_out)
    return files


def _with_notes(messages: list[Message], positions: Collection[tuple[int, int]]) -> list[Message]:
    """Returns the messages with a note at each position. The caller's own stay as they are."""
    contents = {index: list(messages[index].content or ()) for index in dict(positions)}
    note = left_out_note("image")
    for message_index, part_index in positions:
        contents[message_index][part_index] = note
    return [
        message.model_copy(update={"content": contents[index]}) if index in contents else message
        for index, message in enumerate(messages)
    ]
