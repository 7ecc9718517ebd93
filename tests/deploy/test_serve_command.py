import signal
import socket
import subprocess
import sys

import psutil
import pytest
from ray.serve.schema import HTTPOptionsSchema

from prefixserve.configs.settings import Settings
from prefixserve.deploy.cli import preflight
from prefixserve.deploy.placement import Hardware, place
from support.cluster import ENCODER, Server, free_port, script, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_default_server_chats_and_on_sigterm_finishes_its_requests_and_leaves_nothing():
    with Server() as server:
        assert len(server.workers(MODEL)) == 2
        assert len(server.client.embeddings.create(model=ENCODER, input="Hi").data) == 1

        def start(messages, **options):
            raw = server.client.chat.completions.with_raw_response.create(
                model=MODEL,
                messages=messages,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
                **options,
            )
            return raw.headers["x-worker-id"], raw.parse()

        messages = [{"role": "user", "content": "What is the capital of France?"}]
        holder, stream = start(messages, max_tokens=20)
        *chunks, first = stream
        answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert "Paris" in answer

        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Why?"}]
        slow = {"ignore_eos": True, "speculative": False}
        worker_id, stream = start(messages, max_tokens=250, extra_body=slow)
        family = server.process.family()
        server.process.popen.send_signal(signal.SIGTERM)
        *_, second = stream
        assert worker_id == holder
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 16
        assert second.usage.completion_tokens == 250
        assert server.process.popen.wait(90) == 0
        wait_for(lambda: not any(map(is_alive, family)), 20)


def test_a_busy_port_gives_one_line_and_a_failing_status():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [script("prefixserve"), "serve", "--port", str(port)]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1
    line = f"prefixserve: error: cannot listen on 127.0.0.1:{port}: Address already in use\n"
    assert ended.stderr == line


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"model": "/no/such/folder"}, "'/no/such/folder' is not a folder"),
        ({"kv_cache_gb": 10**6}, "GiB of memory; lower"),
        ({"max_context_tokens": 10**6}, "only 2048 positions"),
        ({"device": "cuda"}, "no GPU"),
        ({"device": "cuda", "gpus_per_worker": 1}, "need 1 GPUs, but there are 0"),
        ({"cpus_per_worker": 3}, "need 3 CPUs, but there are 2"),
        ({"cpus_per_worker": 1, "tensor_parallel_size": 4}, "need 4 CPUs, but there are 2"),
        ({"kv_cache_gb": 10**6, "tensor_parallel_size": 2}, "need 20000"),
        ({"tensor_parallel_size": 3}, "possible sizes: 1, 2, 4"),
        ({"requests": {"defaults": {"tools": [{}]}}}, r"requests.defaults: tools\[0\]"),
        ({"requests": {"end_token_ids": [9000]}}, "end_token_ids holds 9000"),
    ],
)
def test_what_cannot_work_is_found_before_ray_starts(tiny_model, model, message):
    settings, hardware = Settings(models=[{"model": tiny_model} | model]), Hardware([2], 0)
    http = HTTPOptionsSchema(host="127.0.0.1", port=free_port())
    with pytest.raises(ValueError, match=message):
        preflight.check(place(settings, hardware), http, hardware)


def test_the_command_line_imports_neither_ray_nor_torch():
    code = "import sys, prefixserve.deploy.cli; print(sorted({'ray', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
