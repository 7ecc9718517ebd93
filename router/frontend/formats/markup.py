"""Finding tags and the ends of JSON objects in text that arrives in pieces."""


def split_at_tag(text: str, *tags: str) -> tuple[str, str | None, str]:
    """The text before the first of `tags`, that tag, and the rest.

    White space before a tag belongs to it. With no tag, the rest is what may yet become one.
    """
    found = [(at, tag) for tag in tags if (at := text.find(tag)) >= 0]
    if found:
        at, tag = min(found)
        return text[:at].rstrip(), tag, text[at + len(tag) :]
    at = text.rfind("<")
    opens = at >= 0 and any(tag.startswith(text[at:]) for tag in tags)
    safe = (text[:at] if opens else text).rstrip()
    return safe, None, text[len(safe) :]


class ObjectScanner:
    """Follows one JSON object from its opening brace, without judging what is inside."""

    def __init__(self) -> None:
        self.ended = False
        self.depth = 0
        self._in_string = False
        self._escaped = False

    def take(self, text: str) -> tuple[str, str]:
        """Split the next piece into what is inside the object and what follows it."""
        if self.ended:
            return "", text
        for at, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == "<":  # a tag: the model never closed the object
                self.ended = True
                return text[:at], text[at:]
            else:
                self._in_string = character == '"'
                self.depth += (character == "{") - (character == "}")
                if self.depth == 0:
                    self.ended = True
                    return text[: at + 1], text[at + 1 :]
        return text, ""
