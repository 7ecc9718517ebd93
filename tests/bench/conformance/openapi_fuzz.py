"""Run schemathesis on a running server's OpenAPI document. Needs `schemathesis`.

Random names match no model and random numbers pass no bound, so a second run narrows them to
reach the workers. Serve with a small `requests.bounds.max_tokens`, or this takes hours.

    python tests/bench/conformance/openapi_fuzz.py http://127.0.0.1:8000
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,"
CHECKS += "response_schema_conformance"


def narrow(node):
    """Drop `model`, and keep integers small."""
    if isinstance(node, list):
        return [narrow(child) for child in node]
    if not isinstance(node, dict):
        return node
    if node.get("type") == "integer":
        return node | {"minimum": max(node.get("minimum", 0), 0), "exclusiveMaximum": 4}
    return {key: narrow(child) for key, child in node.items() if key != "model"}


def narrowed(document):
    """Responses keep their schemas, so bodies get copies of the definitions."""
    text = json.dumps(document)
    copy = narrow(json.loads(text.replace("#/components/schemas/", "#/components/schemas/Narrow")))
    document = json.loads(text)
    for name, schema in copy["components"]["schemas"].items():
        document["components"]["schemas"][f"Narrow{name}"] = schema
    for path, methods in document["paths"].items():
        if "post" in methods:
            methods["post"]["requestBody"] = copy["paths"][path]["post"]["requestBody"]
    return document


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--examples", default="200")
    options = parser.parse_args()
    document = httpx.get(f"{options.url}/openapi.json").json()
    command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json"]
    command += ["--url", options.url, "--checks", CHECKS, "--max-examples", options.examples]
    command += ["--seed", "1", "--suppress-health-check", "all", "--phases", "coverage,fuzzing"]
    failed = False
    for variant in (document, narrowed(document)):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "openapi.json").write_text(json.dumps(variant))
            failed |= subprocess.run(command, cwd=folder).returncode != 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
