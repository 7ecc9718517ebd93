"""Maps a reasoning effort that a chat template does not list to the nearest that it does."""

import re
from collections.abc import Callable

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# gpt-oss's template prints any effort, but the model was trained on only these.
_OF_HARMONY = ["low", "medium", "high"]


def effort_map(source: str, render: Callable[[str], str]) -> dict[str, str]:
    """Returns the replacement for each effort that needs one.

    `render` returns a prompt with an effort, or an empty string if the template refuses it.
    """
    if "reasoning_effort" not in source:
        return {}
    accepted = list(filter(render, EFFORTS))
    named = [each for each in accepted if re.search(rf"""["']{each}["']""", source)]
    levels = [each for each in named if each != "none"]
    if "<|channel|>" in source:
        levels = _OF_HARMONY
        unlisted = [each for each in EFFORTS if each not in levels]
    elif len(accepted) < len(EFFORTS):
        levels = [each for each in accepted if each != "none"]
        unlisted = [each for each in EFFORTS if each not in accepted]
    elif len(levels) > 1:
        # The template has a default for the others, which suits those between the named ones.
        lowest, highest = EFFORTS.index(levels[0]), EFFORTS.index(levels[-1])
        unlisted = [*EFFORTS[1:lowest], *EFFORTS[highest + 1 :]]
    else:
        return {}
    return {each: _nearest(each, levels) for each in unlisted if levels}


def _nearest(effort: str, levels: list[str]) -> str:
    """Returns the level that is nearest to `effort`. Of two as near, the higher."""
    rank = EFFORTS.index(effort)
    return min(reversed(levels), key=lambda level: abs(EFFORTS.index(level) - rank))
