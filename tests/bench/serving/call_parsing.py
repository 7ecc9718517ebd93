"""The time to parse one long argument in each tool format, whole and in pieces of 4 characters.

python tests/bench/serving/call_parsing.py
"""

import json
import sys
import time
from pathlib import Path

from prefixserve.router.frontend.tools.formats import FORMATS

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.formats import parser_for, read

LINE = '    if (a[i] < b) { print("x\\n"); }\n'
FUNCTION = {"name": "f", "parameters": {"properties": {"text": {"type": "string"}}}}


def seconds(name, characters, piece):
    arguments = {"text": (LINE * characters)[:characters]}
    call = {"id": "a1B2c3D4e", "function": {"name": "f", "arguments": arguments}}
    text = FORMATS[name].syntax.write([call])
    pieces = [text[at : at + piece] for at in range(0, len(text), piece)]
    parser, start = parser_for(name, [FUNCTION]), time.process_time()
    result = read(parser, pieces)
    spent = time.process_time() - start
    assert json.loads(result.calls[0][1]) == arguments
    return spent


def main():
    print("| Format | Whole, ms | Against 25,000 | Streamed, ms | Against 25,000 |")
    print("|---|---|---|---|---|")
    for name in FORMATS:
        cells = []
        for piece in (2**20, 4):
            short, long = (
                min(seconds(name, n, piece) for _ in range(2)) for n in (25_000, 100_000)
            )
            cells += [f"{1000 * long:.1f}", f"{long / short:.1f}x"]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
