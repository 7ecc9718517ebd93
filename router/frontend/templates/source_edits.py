"""Edits to a chat template's source, for what it cannot do in the sandbox or should not do."""

import json
import re
from datetime import date

_LIST = r"(\w+\.\w+)"  # in a namespace, which is all that the sandbox lets a template change
_APPEND = re.compile(rf"(\{{%-?\s*)(?:set _ =|do) {_LIST}\.append\((.*?)\)(\s*-?%\}})")
_POP = re.compile(rf"(\{{%-?\s*set \w+ = ){_LIST}\.pop\(0\)(\s*-?%\}})")
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def edited(source: str, today: date | None) -> str:
    source = _APPEND.sub(r"\1set \2 = \2 + [\3]\4", source)
    source = _POP.sub(r"\1\2[0] %}{% set \2 = \2[1:]\3", source)
    if today is None:
        return source
    return _NOW.sub(lambda call: json.dumps(today.strftime(call[2])), source)
