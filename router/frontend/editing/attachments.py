"""Reads a chat's images, and puts a note in place of a tool's image that cannot be read.

A client cannot take a tool's result back, so refusing one would fail every later turn too.
"""

import re
from collections.abc import Awaitable, Callable, Collection, Sequence

from ....workers.common.protocol.errors import InvalidRequest
from ....workers.common.protocol.requests import Media
from ..conversation import Conversation, ImageUrl, Message, left_out_note, may_hold_attachments
from ..images.files import ImageFile

# How a worker's error starts if one image is at fault. It counts the request's images from 1.
_IMAGE_AT_FAULT = re.compile(r"Image (\d+) ")

Position = tuple[int, int]  # the indexes of a message and of a part in it


async def read_images(
    conversation: Conversation,
    read: Callable[[dict[str, ImageUrl]], Awaitable[list[ImageFile]]],
    max_count: int,
    takes: Callable[[ImageFile], bool],
) -> list[ImageFile]:
    """Returns the files of the conversation's images, and gives it notes for those left out.

    `read` raises `InvalidRequest` with the field of an image that it cannot read. A tool's image
    is also left out unless the model `takes` it, and so are the oldest beyond `max_count` images.
    """
    if not (urls := conversation.image_urls()):
        return []
    of_tools = _images_of_tools(conversation)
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
    usable = {
        field: file
        for field, file in zip(urls, files, strict=True)
        if field not in of_tools or takes(file)
    }
    if left_out := [position for field, position in of_tools.items() if field not in usable]:
        conversation.messages = _with_notes(conversation.messages, left_out)
    return list(usable.values())


def without_failed_image(
    conversation: Conversation,
    files: list[ImageFile],
    media: Sequence[Media],
    error: InvalidRequest,
) -> tuple[Conversation, list[ImageFile]] | None:
    """Returns the conversation and its files without the tool's image that a worker has refused.

    Only a worker decodes pixels, so only it finds that they are damaged. `media` are the images of
    its request. Returns None if `error` is not about a tool's image.
    """
    if not (at_fault := _IMAGE_AT_FAULT.match(error.message)):
        return None
    data = media[int(at_fault[1]) - 1].data
    of_tools = _images_of_tools(conversation)
    by_field = dict(zip(conversation.image_urls(), files, strict=True))
    failed = [field for field in of_tools if by_field[field].data == data]
    if not failed:
        return None
    messages = _with_notes(conversation.messages, [of_tools[field] for field in failed])
    rest = [file for field, file in by_field.items() if field not in failed]
    return conversation.model_copy(update={"messages": messages}), rest


def _images_of_tools(conversation: Conversation) -> dict[str, Position]:
    roles = [message.role for message in conversation.messages]
    return {
        field: position
        for field, position in conversation.image_positions().items()
        if may_hold_attachments(roles, position[0])
    }


def _with_notes(messages: list[Message], positions: Collection[Position]) -> list[Message]:
    """Returns the messages with a note at each position. The caller's own stay as they are."""
    contents = {index: list(messages[index].content or ()) for index in dict(positions)}
    note = left_out_note("image")
    for message_index, part_index in positions:
        contents[message_index][part_index] = note
    return [
        message.model_copy(update={"content": contents[index]}) if index in contents else message
        for index, message in enumerate(messages)
    ]
