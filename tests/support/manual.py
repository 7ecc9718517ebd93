"""The tables of docs/configuration.md. Run this file to write them anew."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from prefixserve.configs.api import Defaults
from prefixserve.configs.keys import section_of
from prefixserve.configs.settings import Settings

PAGE = Path(__file__).parents[2] / "docs" / "configuration.md"
MARKER = "<!-- The rest is written by `python tests/support/manual.py`, from the settings. -->"
_LISTS = ("models", "encoders")


def _rows(model, prefix=""):
    for name, field in model.model_fields.items():
        key, section = prefix + name, section_of(field.annotation)
        if section is Defaults:
            names = ", ".join(f"`{each}`" for each in Defaults.model_fields)
            yield f"| `{key}.*` | | For a request that does not say ([API](api.md)): {names}. |"
        elif section and key not in _LISTS:
            yield from _rows(section, f"{key}.")
        elif not section:
            yield f"| `{key}` | {_default(field)} | {_meaning(field)} |"


def _default(field):
    if field.is_required():
        return "required"
    shown = json.dumps(field.default).strip('"')
    return "" if field.default is None else f"`{shown}`"


def _meaning(field):
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    listed = f"One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
    return f"{listed} {field.description or ''}".strip()


def expected_page():
    sections = {"Server": Settings} | {
        f"Each of `{key}`": section_of(Settings.model_fields[key].annotation) for key in _LISTS
    }
    lines = [PAGE.read_text().partition(MARKER)[0] + MARKER]
    for title, model in sections.items():
        lines += ["", f"## {title}", "", "| Key | Default | |", "|---|---|---|", *_rows(model)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(expected_page())
