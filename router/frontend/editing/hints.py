"""Writes the options for which chat templates have no variable into the conversation, as text."""

from ..conversation import Conversation, Message, TextPart
from ..options.options import JsonSchema, Options

_VERBOSITY = {"low": "Keep your answers short.", "high": "Give long and detailed answers."}


def with_hints(conversation: Conversation, options: Options) -> Conversation:
    """Returns the conversation with the verbosity, and the description of the answer's schema.

    They end its first message, so that each turn's prompt still starts with the turn's before. A
    system message of their own would displace the template's default one.
    """
    hints = [_VERBOSITY[options.verbosity]] if options.verbosity in _VERBOSITY else []
    schema = options.answer_format
    if isinstance(schema, JsonSchema) and schema.description:
        named = f" named {schema.name}" if schema.name else ""
        hints.append(f"Answer in the JSON format{named}: {schema.description}")
    if not hints:
        return conversation
    parts = [TextPart(type="text", text=hint) for hint in hints]
    first, *rest = conversation.messages
    is_continued = conversation.continue_final_message and not rest
    if first.role in ("assistant", "tool") or is_continued:
        messages = [Message(role="system", content=[*parts]), first, *rest]
    else:
        content = first.content or []
        own = [TextPart(type="text", text=content)] if isinstance(content, str) else content
        messages = [first.model_copy(update={"content": [*own, *parts]}), *rest]
    return conversation.model_copy(update={"messages": messages})
