"""Finds where the prompt of a chat's next turn will differ from this turn's.

Templates drop the reasoning of past answers, and some open the generation prompt with tokens that a
past answer lacks. A recurrent model can reuse its state only if it saved it before that point.
"""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress

from ....workers.common.protocol.errors import InvalidRequest
from ..conversation import Conversation, Message

_ANSWER = Message(role="assistant", content="!")
_QUESTION = Message(role="user", content="?")


def unstable_ends(
    conversation: Conversation, text: str, render: Callable[[Conversation], str]
) -> set[str]:
    """Returns the suffixes of `text` that change once it is answered, or the user speaks again."""
    answered = list(conversation.messages)
    if answered[-1].role != "assistant":
        answered.append(_ANSWER)
    ends = set()
    for messages in (answered, [*answered, _QUESTION]):
        fields = {"add_generation_prompt": False, "continue_final_message": False}
        with suppress(InvalidRequest):
            later = render(conversation.model_copy(update={"messages": messages, **fields}))
            ends.add(text[_shared_length(text, later) :])
    return ends


def _shared_length(text: str, other: str) -> int:
    """Returns the length of the common prefix, by bisection."""
    return bisect_left(
        range(len(text)), True, key=lambda index: not other.startswith(text[: index + 1])
    )
