"""Drops a conversation's oldest turns until its prompt fits, for `truncation: "auto"`."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import takewhile

from ..conversation import IMAGE_MARK, Conversation, Message, text_of, turn_starts

_ANSWER_SHARE = 4  # the answer gets up to a quarter of the tokens that truncation can free


def truncated(
    conversation: Conversation,
    count_tokens: Callable[[Conversation], int],
    context_tokens: int,
    answer_tokens: int | None,
) -> Conversation:
    """Returns the conversation without as many old turns as leaves room for an answer.

    The opening system messages, the user's last turn and the last exchange always stay, and a call
    is never parted from its results. If even those are too long, they are returned all the same.
    """
    messages = conversation.messages
    opening = sum(1 for _ in takewhile(lambda each: each.role in ("system", "developer"), messages))
    starts = turn_starts(messages)
    question = starts[-1] if starts else opening - 1
    # Within the last turn, a tool loop is cut before one of the assistant's messages.
    steps = [i for i in range(question + 1, len(messages)) if messages[i].role == "assistant"]
    cuts = [cut for cut in (*starts, *steps[1:]) if cut > opening]
    if not cuts:
        return conversation

    # The user may have spoken again after a tool's result, in the middle of the last turn.
    interjection = max((i for i, each in enumerate(messages) if _is_users_text(each)), default=-1)

    def cut_at(cut: int) -> Conversation:
        asked = messages[max(question, opening) : steps[0]] if cut > question else []
        if cut > question and steps[0] < interjection < cut:
            asked.append(messages[interjection])
        kept = [*messages[:opening], *asked, *messages[cut:]]
        return conversation.model_copy(update={"messages": kept})

    tokens = count_tokens(conversation)
    if tokens < context_tokens - context_tokens // _ANSWER_SHARE:
        return conversation
    free_tokens = context_tokens - count_tokens(cut_at(cuts[-1]))
    reserved = min(answer_tokens or context_tokens, free_tokens // _ANSWER_SHARE)
    limit = context_tokens - max(reserved, 1)
    if tokens <= limit:
        return conversation
    cuts = list(_spaced(cuts, messages, step_bytes=context_tokens // 2))
    fitting = bisect_left(
        cuts, True, hi=len(cuts) - 1, key=lambda cut: count_tokens(cut_at(cut)) <= limit
    )
    return cut_at(cuts[fitting])


def _spaced(cuts: list[int], messages: list[Message], step_bytes: int) -> Iterator[int]:
    """Yields cuts that lie at least `step_bytes` apart, and then all those after the last of them.

    Cutting no more than is needed would change the prompt's start in every turn, and so miss the
    cache. These cuts depend only on the messages before them, so several turns share one.
    """
    previous = unspaced = size = 0
    for position, cut in enumerate(cuts):
        size += sum(map(_size, messages[previous:cut]))
        previous = cut
        if size >= step_bytes:
            yield cut
            size = 0
            unspaced = position + 1
    yield from cuts[unspaced:]


def _is_users_text(message: Message) -> bool:
    return message.role == "user" and IMAGE_MARK not in text_of(message.content)


def _size(message: Message) -> int:
    return len(message.model_dump_json(exclude_defaults=True).encode())
