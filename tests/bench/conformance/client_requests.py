"""Replay recorded requests against a running server, and check each response.

Each line of the file has a `kind`, `method`, `path`, perhaps `headers` and a `body`, and `expect`:
a `status`, texts that the body `contains`, and texts that `headers` contain.

    python tests/bench/conformance/client_requests.py http://127.0.0.1:8000 requests.jsonl
"""

import argparse
import json
import sys
from pathlib import Path

import httpx


def faults(http, case):
    content = json.dumps(case["body"]) if "body" in case else None  # keeps a lone surrogate
    headers = ({"content-type": "application/json"} if content else {}) | case.get("headers", {})
    response = http.request(case["method"], case["path"], headers=headers, content=content)
    expected = case["expect"]
    if response.status_code != expected["status"]:
        yield f"status {response.status_code}: {response.text[:200]}"
        return
    for text in expected.get("contains", ()):
        if text not in response.text:
            yield f"no {text} in {response.text[:200]}"
    for name, text in expected.get("headers", {}).items():
        if name not in response.headers or text not in response.headers[name]:
            yield f"{name} is {response.headers.get(name)!r}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("cases", type=Path)
    options = parser.parse_args()
    lines = options.cases.read_text("utf-8-sig").split("\n")
    cases, failed = [json.loads(line) for line in lines if line.strip()], 0
    with httpx.Client(base_url=options.url, timeout=120, trust_env=False) as http:
        for case in cases:
            found = list(faults(http, case))
            failed += bool(found)
            print("FAIL" if found else "ok  ", case["kind"], *found, sep="  ")
    print(f"{len(cases) - failed} of {len(cases)} as expected")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
