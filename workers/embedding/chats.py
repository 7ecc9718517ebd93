"""Tokenizes a conversation for an encoder that has a chat template, such as a reward model."""

from transformers import PreTrainedTokenizerFast

from ..common.control_tokens import TextMarker, control_tokens, unmarked
from ..common.marked_encoder import MarkedEncoder
from ..common.protocol.encoding import ChatInput
from ..common.protocol.errors import InvalidRequest
from .limits import check_characters


class ChatReader:
    """Renders the chat template. A message that spells a control token stays plain text."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self._tokenizer = tokenizer
        backend = tokenizer.backend_tokenizer
        self._encoder = MarkedEncoder(backend, tokenizer.unk_token_id)
        added = backend.get_added_tokens_decoder()
        self._marker = TextMarker(control_tokens(added, str(tokenizer.chat_template)))

    def token_ids(self, chat: ChatInput) -> list[int]:
        """Return the conversation's ids, with only the special tokens that the template writes."""
        check_characters("".join(message["content"] for message in chat.messages), "messages", 0)
        mark = self._marker.mark
        messages = [message | {"content": mark(message["content"])} for message in chat.messages]
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=chat.add_generation_prompt
            )
        except Exception as error:  # a template is a program, and may fail in any way
            cause = unmarked(str(error))[:500]
            raise InvalidRequest(
                f"The model's chat template refused the messages: {cause}", "messages"
            ) from None
        return self._encoder.ids([str(text)])[0]
