"""Oversized requests against a process that the kernel ends if it takes too much."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import orjson
import psutil
import pytest

SPARE_BYTES, SPARE_CPU_S = 2**30, 60


def oversized():
    def chat(**fields):
        return orjson.dumps({"messages": [{"role": "user", "content": "hi"}]} | fields)

    def schema(content):
        return chat(response_format={"type": "json_schema", "json_schema": {"schema": content}})

    yield b" " * 2**26
    yield b'{"messages":' + b"[" * 10**6 + b"]" * 10**6 + b"}"
    yield b'{"messages":[' + b"{}," * 10**7 + b"{}]}"
    yield chat(messages=[{"role": "user", "content": "hi"}] * 40_000)
    yield chat(messages=[{"role": "user", "content": "hi " * 10**7}])
    yield chat(stop=["x"] * 10**6)
    yield chat(stop_token_sequences=[[1] * 10**6])
    yield chat(n=10**9)
    yield schema({"properties": {f"p{at}": {} for at in range(50_000)}})
    yield schema({"enum": ["x" * 10**7]})


def serve_under_a_cap(model):
    from support.api_server import ApiServer, generating_model
    from support.scripted import Scripted

    with ApiServer(generating_model(model, Scripted())) as server:
        process = psutil.Process()
        for limit, most in {
            resource.RLIMIT_DATA: process.memory_info().data + SPARE_BYTES,
            resource.RLIMIT_CPU: int(sum(process.cpu_times()[:2])) + SPARE_CPU_S,
        }.items():
            resource.setrlimit(limit, (most, most))
        for body in oversized():
            print(server.http.post("/v1/chat/completions", content=body).status_code)
        print(server.http.get("/health").status_code)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory cap")
def test_oversized_requests_get_a_4xx_under_a_cap_on_memory_and_time(tiny_model):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "RAYON_NUM_THREADS": "2"}
    done = subprocess.run(
        [sys.executable, __file__, tiny_model], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    *refusals, health = done.stdout.split()
    assert len(refusals) == 10 and set(refusals) == {"400", "413"} and health == "200"


if __name__ == "__main__":
    serve_under_a_cap(sys.argv[1])
