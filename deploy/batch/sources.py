"""Identifies the model behind each row, so that no output mixes two models' answers."""

from typing import Any, NamedTuple

from ...router.frontend.fingerprint import HEADER, differing_parts


class ModelChanged(ValueError):
    """The output was begun by a different model from the one that answers now."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}. To resume, use the model and settings that began the output; to start "
            "over, delete the output or name another"
        )


class AnswerSource(NamedTuple):
    """The model that answered a row.

    Rows from releases before 0.3.0, and from other servers, have a name and no fingerprint.
    """

    name: str
    fingerprint: str

    @classmethod
    def of(cls, row: dict[str, Any]) -> "AnswerSource | None":
        """Return the row's model, or None if it shows none, as an error's row does."""
        response = row.get("response")
        name = _text(response, "body", "model")
        fingerprint = _text(response, "headers", HEADER)
        return cls(name, fingerprint) if name or fingerprint else None

    def check_continued_by(self, current: "AnswerSource") -> None:
        """Raise `ModelChanged` unless `current` is the same model as this one.

        Fingerprints decide if both have one, so a model may be moved or renamed.
        """
        earlier = f"the output has answers from {self.name!r}"
        if self.fingerprint and current.fingerprint:
            if parts := differing_parts(self.fingerprint, current.fingerprint):
                raise ModelChanged(
                    f"{earlier}, but the model that answers now, {current.name!r}, differs in its "
                    f"{' and its '.join(parts)}"
                )
        elif self.name != current.name:
            raise ModelChanged(
                f"{earlier}, but the model that answers now is {current.name!r} (if that is the "
                "same model, give it the earlier name with --served-model-name)"
            )


def _text(value: Any, *keys: str) -> str:
    """Return the string at the path `keys` inside `value`, or "" if there is none."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else ""
