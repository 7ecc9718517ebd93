"""Where a chat's next turn will depart from this one's prompt, by asking the template.

Templates drop the reasoning of past answers, and some open the generation prompt with tokens that
a past answer lacks. A recurrent model has to keep its state from before that.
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
    """The ends of `text` that change once it is answered, and once the user has spoken again."""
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
    return bisect_left(range(len(text)), True, key=lambda at: not other.startswith(text[: at + 1]))
