"""How a router's work grows with each thing that a request or its reply can have many of.

python tests/bench/serving/request_growth.py [WORD]    # only the cases whose name has the word

Each case is sent at a tenth of its size and then in full, which is near a default limit. The
workers are fakes. "Growth" is the ratio of the process's CPU time, and about 10 is linear. "Stall"
is the most CPU time that the process spent between two turns of the event loop, so it counts a
thread that holds the interpreter's lock, and not the machine's other load.
"""

import asyncio
import gc
import sys
import tempfile
import time
from pathlib import Path

import orjson

from prefixserve.workers.common.gc_tuning import calm_collector

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import print_table
from support.checkpoints import save_tiny_model
from support.large_requests import CASES, application, post


async def measure(app, case, count):
    """The status, the CPU time and the longest stall."""
    data, headers = orjson.dumps(case.body(count)), case.headers(count)
    gc.collect()
    began = last = time.process_time()
    request, stall = asyncio.create_task(post(app, case.route, data, headers)), 0.0
    while not request.done():
        await asyncio.wait([request], timeout=0.002)
        now = time.process_time()
        stall, last = max(stall, now - last), now
    return request.result()[0], last - began, stall


async def main(word):
    with tempfile.TemporaryDirectory() as folder:
        app = application(save_tiny_model(folder))
    calm_collector()
    rows = []
    for name, case in CASES.items():
        if word in name:
            await measure(app, case, 1)
            small_status, small_s, _ = await measure(app, case, case.count // 10)
            status, large_s, stall_s = await measure(app, case, case.count)
            figures = round(1000 * large_s), round(large_s / small_s, 1), round(1000 * stall_s)
            rows.append([name, case.count, f"{small_status}, {status}", *figures])
            print(*rows[-1], sep="\t", file=sys.stderr)
    print_table(["Case", "Count", "Statuses", "CPU, ms", "Growth", "Stall, ms"], rows)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else ""))
