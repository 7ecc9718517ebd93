"""The program that validates answers for `answers.py`. It imports nothing of this package.

Each line of input is a job, and each line of output is that job's error message, or null.
"""

import json
import resource
import signal
import sys
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable

_MEMORY_BYTES = 2**30
_DETAIL_CHARACTERS = 300

Errors = Iterator[ValidationError]


def problem_of(schema: dict[str, Any], unenforced: list[str], text: str) -> str | None:
    """Returns the error message for an answer that breaks the schema, or None."""
    try:
        answer, _ = json.JSONDecoder().raw_decode(text.lstrip())  # a stop token's text may follow
    except json.JSONDecodeError:
        return None  # the grammar allows only JSON, so one of the client's own stops cut it short
    error = next(_validator(schema, "format" in unenforced).iter_errors(answer), None)
    if error is None:
        return None
    keyword, error = next(_blamed([error], unenforced), (error.validator, error))
    detail = f"at {error.json_path!r}, {error.message}"[:_DETAIL_CHARACTERS]
    return (
        f"The model's answer breaks the schema's keyword {keyword}, which cannot be enforced "
        f"while it is written: {detail}"
    )


def _validator(schema: dict[str, Any], checks_formats: bool) -> Any:
    """Returns a jsonschema validator that reads a schema the way clients mean it."""
    named = {"$schema": str(schema.get("$schema"))}
    dialect = validators.validator_for(named, default=Draft202012Validator)
    keywords = {"pattern": _pattern, "multipleOf": _multiple_of}
    if dialect is Draft202012Validator:  # clients write the older forms and name no dialect
        older = Draft7Validator.VALIDATORS
        keywords |= {"items": _items, "dependencies": older["dependencies"]}
    # `$schema` is dropped, because on a reference to the root it would make jsonschema switch back
    # to the standard validator, without the keywords that are replaced above.
    root = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
    return validators.extend(dialect, keywords)(
        root,
        registry=Registry(),  # the default one downloads other documents
        format_checker=dialect.FORMAT_CHECKER if checks_formats else None,
    )


def _pattern(validator: Any, pattern: str, value: Any, _: Any) -> Errors:
    """Checks `pattern` with `regex`, which has JavaScript's named groups and Unicode properties."""
    if validator.is_type(value, "string") and not regex.search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Any, step: float, value: Any, _: Any) -> Errors:
    """Checks `multipleOf` in decimal, since in floating point 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step!r}")


def _items(validator: Any, items: Any, value: Any, schema: dict[str, Any]) -> Errors:
    """Checks `items`, also in draft 7's form of a list."""
    if isinstance(items, list):
        for keyword in ("items", "additionalItems"):
            check = Draft7Validator.VALIDATORS[keyword]
            yield from check(validator, schema.get(keyword, True), value, schema)
    else:
        yield from Draft202012Validator.VALIDATORS["items"](validator, items, value, schema)


def _blamed(
    errors: Iterable[ValidationError], unenforced: list[str]
) -> Iterator[tuple[str, ValidationError]]:
    """Yields each error under an unenforced keyword, with that keyword, even inside an `anyOf`."""
    for error in errors:
        yield from ((each, error) for each in reversed(error.schema_path) if each in unenforced)
        yield from _blamed(error.context, unenforced)


def _reply(schema: dict[str, Any], unenforced: list[str], text: str) -> str | None:
    try:
        return problem_of(schema, unenforced, text)
    except Unresolvable as error:
        keywords, cause = "$ref", f"{error.ref!r} is not in the schema, and is never fetched"
    except Exception as error:  # jsonschema raises all kinds for a schema that is malformed
        keywords, cause = ", ".join(unenforced), repr(error)
    return f"The answer cannot be checked against {keywords}: {cause[:_DETAIL_CHARACTERS]}"


def main() -> None:
    """Answers jobs until the input closes, within limits on memory and CPU time."""
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    # The default action of SIGPROF ends the process, even while it is inside C code.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        schema, unenforced, text, cpu_s = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        reply = _reply(schema, unenforced, text)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
