"""A command that takes vLLM's flags beside its own options."""

from textwrap import fill
from typing import Any

from typer.core import TyperCommand

from ..terminal import show
from .flags import FLAGS, flag_of, with_long_name

_HEADINGS = {
    "works": "vLLM's flags that work (a switch also has a --no- form):",
    "has no effect": "vLLM's flags that get a note, and have no effect:",
    "is refused": "vLLM's flags that are refused, each with what to do instead:",
}
_WIDTH = 100


class FlagCommand(TyperCommand):
    """Leaves vLLM's flags among the command's arguments, and lists them in `--help`."""

    ignore_unknown_options = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # Typer would read `-cc` or `-dcp` as the command's own `-c`.
        return super().parse_args(ctx, list(map(with_long_name, args)))

    def format_help(self, ctx: Any, formatter: Any) -> None:
        super().format_help(ctx, formatter)
        for status, heading in _HEADINGS.items():
            show(f"\n{heading}")
            for meaning, flags in flags_by_meaning(status).items():
                verb = "sets " if status == "works" else ""
                text = f"{', '.join(flags)}: {verb}{meaning.replace('`', '')}"
                show(
                    fill(
                        text,
                        _WIDTH,
                        initial_indent="  ",
                        subsequent_indent="      ",
                        break_on_hyphens=False,
                    )
                )


def flags_by_meaning(status: str) -> dict[str, list[str]]:
    """Return the flags that have a status, grouped by what the manual says of them."""
    groups: dict[str, list[str]] = {}
    for name, option in FLAGS.items():
        if option.status == status:
            groups.setdefault(option.meaning, []).append(flag_of(name))
    return groups
