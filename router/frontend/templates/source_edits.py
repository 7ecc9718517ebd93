"""Edits a chat template's source, so that it runs in the sandbox and its date can be fixed."""

import json
import re
from datetime import date

_LIST = r"(\w+\.\w+)"  # a namespace's attribute, which is all that a template may assign to
_APPEND = re.compile(rf"(\{{%-?\s*)(?:set _ =|do) {_LIST}\.append\((.*?)\)(\s*-?%\}})")
_POP = re.compile(rf"(\{{%-?\s*set \w+ = ){_LIST}\.pop\(0\)(\s*-?%\}})")
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def edit_source(source: str, today: date | None) -> str:
    """Rewrites `append` and `pop(0)` as assignments, and `strftime_now` as `today` if given.

    The sandbox forbids changing a list in place. A fixed date keeps prompts' prefixes the same from
    day to day.
    """
    source = _APPEND.sub(r"\1set \2 = \2 + [\3]\4", source)
    source = _POP.sub(r"\1\2[0] %}{% set \2 = \2[1:]\3", source)
    if today is None:
        return source
    return _NOW.sub(lambda call: json.dumps(today.strftime(call[2])), source)
