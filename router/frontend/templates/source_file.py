"""Reads the chat template that an operator has given."""

from pathlib import Path


def template_source(given: str) -> str:
    """Returns a template's text, given that text or the name of a file that holds it."""
    if "{{" in given or "{%" in given:
        return given
    content = Path(given).read_bytes()
    if not content.strip():
        raise ValueError(f"the chat template {given} is empty")
    if b"\0" in content:
        raise ValueError(f"the chat template {given} is UTF-16 or not text; save it as UTF-8")
    try:
        return Path(given).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"the chat template {given} is not UTF-8 at line {line}; save it as UTF-8"
        ) from None
