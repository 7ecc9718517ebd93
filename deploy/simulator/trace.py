"""Reads a trace in Mooncake's format: one JSON object a line, with the ids of prefix blocks."""

import codecs
import gzip
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import shorten
from typing import Annotated, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

# A trace does not state its block size, so these are tried. If two fit equally, the first wins.
BLOCK_SIZES = (512, 256, 128, 64, 32, 16, 1024, 2048, 4096)
EXAMPLE = '{"timestamp": 0, "input_length": 600, "output_length": 50, "hash_ids": [0, 1]}'


class TraceError(ValueError):
    """A trace file is unreadable or malformed. The message says where."""


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


class Record(BaseModel):
    """One line of a trace. `timestamp` is in milliseconds."""

    timestamp: Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
    input_length: Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_not_boolean)]
    output_length: Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_not_boolean)]
    hash_ids: list[Annotated[int | str, Field(union_mode="left_to_right")]]

    def fits(self, block_size: int) -> bool:
        """Return whether the ids match this block size. A last, partial block may have no id."""
        return abs(len(self.hash_ids) * block_size - self.input_length) < block_size


class Arrival(NamedTuple):
    """One request, as the simulator replays it."""

    at_s: float
    prompt_tokens: int
    output_tokens: int
    hashes: tuple[bytes, ...]  # of the prompt's full blocks


@dataclass(frozen=True, slots=True)
class Trace:
    """The requests of a trace, and the size of their blocks in tokens."""

    arrivals: tuple[Arrival, ...]  # in order of time, from 0
    block_size: int

    @property
    def duration_s(self) -> float:
        return self.arrivals[-1].at_s

    def first(self, seconds: float) -> Self:
        """Return the part of the trace that arrives in its first `seconds`."""
        return replace(
            self, arrivals=tuple(arrival for arrival in self.arrivals if arrival.at_s < seconds)
        )

    @classmethod
    def of(cls, records: Iterable[Record], block_size: int) -> Self:
        """Build a trace from records in any order, turning their block ids into prefix hashes."""
        ordered = sorted(records, key=lambda record: record.timestamp)
        # As with real hashes, equal ids name the same block only after equal prefixes.
        names: dict[tuple[bytes, int | str], bytes] = {}
        arrivals = []
        for record in ordered:
            hashes = [b""]
            for block in record.hash_ids[: record.input_length // block_size]:
                hashes.append(names.setdefault((hashes[-1], block), b"%d" % len(names)))
            at_s = (record.timestamp - ordered[0].timestamp) / 1000
            # Even a request that returned nothing has sampled its stop token.
            output_tokens = max(1, record.output_length)
            arrivals.append(Arrival(at_s, record.input_length, output_tokens, tuple(hashes[1:])))
        return cls(tuple(arrivals), block_size)


def read_trace(path: Path) -> Trace:
    """Read a trace file, inferring the block size that the most lines agree with."""
    lines = enumerate(_text(path).split("\n"), start=1)
    records = {number: _parse(number, line) for number, line in lines if line.strip()}
    if not records:
        raise TraceError(f"The file has no requests. Each line should look like {EXAMPLE}")
    size = max(BLOCK_SIZES, key=lambda size: sum(record.fits(size) for record in records.values()))
    for number, record in records.items():
        if not record.fits(size):
            raise TraceError(
                f"Line {number}: hash_ids has {len(record.hash_ids)} ids, but an input_length of "
                f"{record.input_length} makes {-(-record.input_length // size)} blocks of {size}."
            )
    return Trace.of(records.values(), size)


def _text(path: Path) -> str:
    """Return a file's text. It may be gzipped, and in UTF-8 or UTF-16."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"The file cannot be read: {error}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(number: int, line: str) -> Record:
    """Parse one line, or raise a `TraceError` that names the line and its fault."""
    try:
        return Record.model_validate_json(line)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        if not error["loc"]:
            reason = error["msg"].replace("line 1 ", "")
            fault = f"{shorten(line, 40, placeholder='...')!r} is not a JSON object ({reason})"
        elif error["type"] == "missing":
            fault = f"{error['loc'][0]} is missing"
        else:
            wanted = error["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
            fault = f"{error['loc'][0]} has {str(error['input'])[:60]}, but {wanted}"
        raise TraceError(f"Line {number}: {fault}. A line looks like {EXAMPLE}") from None
