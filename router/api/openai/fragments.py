"""Writing a large reply's JSON part by part."""

import orjson


def json_fragment(content: object) -> orjson.Fragment:
    """`content` as JSON text, which orjson later copies into a reply as it is.

    orjson holds the interpreter's lock, so writing millions of values in one call would stall the
    event loop even from another thread. Text is also far smaller than the objects it replaces.
    """
    # orjson's own buffer is at least 1 KiB, however short the text, so the text is copied out.
    text = bytes(memoryview(orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)))
    return orjson.Fragment(text)
