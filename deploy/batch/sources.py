"""Which model gave a row's answer, so that no output mixes two models' answers."""

from typing import Any, NamedTuple

from ...router.frontend.fingerprint import HEADER, differing_parts


class OtherModel(ValueError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}. To resume, use the model and settings that began the output; to start "
            "over, delete the output or name another"
        )


class Source(NamedTuple):
    """Rows of releases before 0.3.0, and those from other servers, have a name alone."""

    name: str
    fingerprint: str

    @classmethod
    def of(cls, row: dict[str, Any]) -> "Source | None":
        """None for a row that shows no model, such as an error's."""
        response = row.get("response")
        shown = _text(response, "body", "model"), _text(response, "headers", HEADER)
        return cls(*shown) if any(shown) else None

    def check_continued_by(self, current: "Source") -> None:
        """A model with the same fingerprint may have been moved or renamed."""
        earlier = f"the output has answers from {self.name!r}"
        if self.fingerprint and current.fingerprint:
            if parts := differing_parts(self.fingerprint, current.fingerprint):
                raise OtherModel(
                    f"{earlier}, but the model that answers now, {current.name!r}, differs in its "
                    f"{' and its '.join(parts)}"
                )
        elif self.name != current.name:
            raise OtherModel(
                f"{earlier}, but the model that answers now is {current.name!r} (if that is the "
                "same model, give it the earlier name with --served-model-name)"
            )


def _text(value: Any, *keys: str) -> str:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else ""
