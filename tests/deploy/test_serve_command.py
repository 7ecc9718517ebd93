import re
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from prefixserve.configs.settings import Settings
from prefixserve.deploy.cli import app
from prefixserve.deploy.cli.flags import parse_arguments
from prefixserve.deploy.cli.startup import preflight
from prefixserve.deploy.cli.startup.preparation import configure
from prefixserve.deploy.placement import Hardware, place
from prefixserve.workers.models.architectures.registry import ARCHITECTURES, WRAPPERS
from support.cluster import ENCODER, Server, kill, script, wait_for
from support.processes import is_alive

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, capsys):
    runpy.run_path(str(EXAMPLES / name))
    return capsys.readouterr().out


@pytest.mark.ray
def test_a_model_starts_calmly_runs_the_examples_and_on_sigterm_finishes_and_leaves_nothing(
    monkeypatch, capsys, tmp_path
):
    flags = ["--served-model-name", MODEL, "small", "--max-model-len", "1k", "--trust-remote-code"]
    with Server(arguments=[MODEL, *flags]) as server:
        assert (
            "1 cpu worker, bfloat16 weights, a context of 1,000 tokens" in server.process.output()
        )
        assert f"version {server.workers(MODEL)[0]['version']}" in server.process.output()
        assert len(server.workers(MODEL)) == 1 and not server.encoders()
        assert len(server.client.embeddings.create(model=ENCODER, input="Hi").data) == 1
        assert server.client.completions.create(model="small", prompt="A").model == MODEL

        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        assert re.search(r"Paris.*\n.*\([1-9]\d+ of", example("chat.py", capsys))
        assert example("structured.py", capsys).startswith("Review(sentiment=")
        job = ["-i", EXAMPLES / "batch.jsonl", "-o", tmp_path / "out", "--url", server.url]
        result = CliRunner().invoke(app, ["run-batch", *map(str, job)])
        assert "3 rows, of which 0 are errors" in result.stderr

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
        [worker] = server.workers(MODEL)
        family = server.process.family()
        for _ in range(5):  # until the worker is frozen before it has finished
            finished = server.metric("requests_total", model=MODEL)
            worker_id, stream = start(messages, max_tokens=100, extra_body=slow)
            kill(worker, signal.SIGSTOP)
            if server.metric("requests_total", model=MODEL) == finished:
                break
            kill(worker, signal.SIGCONT)
        else:
            pytest.fail("every request finished before its worker was frozen")
        server.process.popen.send_signal(signal.SIGTERM)
        wait_for(lambda: not server.is_ready())
        kill(worker, signal.SIGCONT)
        *_, second = stream
        assert worker_id == holder
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 16
        assert second.usage.completion_tokens == 100
        assert server.process.popen.wait(90) == 0
        wait_for(lambda: not any(map(is_alive, family)), 20)
        lines = server.process.output().split("\n")[:-1]
    ours = re.compile(r'prefixserve: [ -~]+|\{"time".*\}')
    assert not "\n".join(line for line in lines if not ours.fullmatch(line))
    assert sum('"route":"POST /v1/embeddings"' in line for line in lines) == 2


def test_the_offline_example_runs(capsys):
    assert "France is Paris" in example("offline.py", capsys)


def test_one_model_gets_a_worker_on_the_cpu_or_fills_the_gpus(tiny_model):
    def workers(gpus, *words):
        return configure(parse_arguments([tiny_model, *words]), gpus)[1].models[0].workers

    assert [workers(0), workers(8), workers(8, "-tp", "4"), workers(8, "device=cpu")] == [
        1,
        8,
        2,
        1,
    ]
    assert [workers(8, "workers=3"), workers(0, "-dp", "2")] == [3, 2]


@pytest.mark.ray
def test_a_busy_port_gives_one_line_and_a_failing_status():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [script("prefixserve"), "serve", "--port", str(port)]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1
    line = f"prefixserve: error: cannot listen on 127.0.0.1:{port}: Address already in use\n"
    assert ended.stderr.splitlines(keepends=True)[1:] == [line]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"model": "/no/such/folder"}, "'/no/such/folder' is not a folder"),
        ({"kv_cache_gb": 10**6}, "GiB of memory; lower"),
        ({"kv_host_gb": 10**6}, "1000000.0 for `kv_host_gb`"),
        ({"lora": {"folder": "/", "max_resident": 10**8}}, "for `lora`"),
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
    with pytest.raises(ValueError, match=message):
        preflight.check(place(settings, hardware), hardware)


def test_the_command_line_imports_neither_ray_nor_torch():
    code = "import sys, prefixserve.deploy.cli; print(sorted({'ray', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_router_reads_every_family_and_an_image_without_torch(tiny_vision_model):
    code = """
import sys
from prefixserve.router.replica import do_without_torch
do_without_torch()
from transformers import AutoConfig
from prefixserve.configs.settings import ModelSettings
from prefixserve.router.frontend.model import GeneratingModel
import prefixserve.router.api.app
from prefixserve.workers.models.checkpoint.gguf import families, hub, tokenizer
for family in sys.argv[2:]:
    AutoConfig.for_model(family).get_text_config()
print(bool(GeneratingModel(ModelSettings(model=sys.argv[1])).vision), sys.modules["torch"])
"""
    command = [sys.executable, "-c", code, str(tiny_vision_model), *ARCHITECTURES, *WRAPPERS]
    assert subprocess.check_output(command, text=True) == "True None\n"
