import json
import random
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count, groupby
from threading import Event, Thread

import httpx
import pytest
from typer.testing import CliRunner

from prefixserve import LLM, SamplingParams
from prefixserve.deploy.batch import job
from prefixserve.deploy.batch.job import run_job
from prefixserve.deploy.cli import app
from support.cluster import Process, script, wait_for
from support.encoders import save_tiny_encoder


def line(name, url="/v1/completions", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def rows(file):
    return [json.loads(each) for each in file.read_text().splitlines()]


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def echoing(seen, statuses=()):
    """A server that gives these statuses first, and then each request's own body."""
    statuses = list(statuses)

    def answer(request):
        seen.append(body := json.loads(request.content or "{}"))
        return httpx.Response(statuses.pop(0) if statuses else 200, json=body)

    return lambda _: httpx.AsyncClient(transport=httpx.MockTransport(answer), base_url="http://a")


def test_each_lines_own_model_answers_as_llm_does_and_a_bad_line_stops_nothing(
    tiny_model, tmp_path, files
):
    source, target = files
    encoder, chat = str(save_tiny_encoder(tmp_path / "e")), [{"role": "user", "content": "Hé"}]
    greedy = {"model": tiny_model, "temperature": 0, "max_tokens": 5}
    good = [
        line("text", prompt="Hello", **greedy),
        line("chat", "/v1/chat/completions", messages=chat, **greedy),
        line("vector", "/v1/embeddings", model=encoder, input="Hello"),
    ]
    bad = {
        "{oops": "Line 5 is not JSON",
        "[]": "custom_id",
        line("text", prompt="Again"): "repeats the custom_id of line 1",
        line("url", "/v1/load_lora_adapter"): "has the url",
        line("stream", prompt="a", stream=True): "stream",
        line("field", prompt="a", model=tiny_model, temperature=-1): "temperature",
        line("model", prompt="a", model=str(tmp_path)): "config.json",
        line("kind", prompt="a", model=encoder): "does not serve this url",
    }
    text = "\r\n".join([*good, "", *bad, ""])
    source.write_bytes(text.encode("utf-8-sig") + b'{"custom_id": "\xe9"}')
    command = ["run-batch", "-i", str(source), "-o", str(target), "kv_cache_gb=0.01"]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 0 and "12 rows, of which 9 are errors" in result.stderr
    messages = [row["error"]["message"] for row in rows(target) if row["error"]]
    assert all(any(text in each for each in messages) for text in [*bad.values(), "not UTF-8"])
    bodies = {row["custom_id"]: row["response"]["body"] for row in rows(target) if not row["error"]}
    params = SamplingParams(temperature=0, max_tokens=5)
    with LLM(tiny_model, kv_cache_gb=0.01) as llm:
        assert (
            bodies["text"]["choices"][0]["text"] == llm.generate("Hello", params)[0].outputs[0].text
        )
        answer = llm.chat(chat, params)[0].outputs[0].text
        assert bodies["chat"]["choices"][0]["message"]["content"] == answer
    with LLM(encoder) as llm:
        assert bodies["vector"]["data"][0]["embedding"] == llm.embed("Hello")[0].outputs.embedding


def test_questions_about_one_document_go_together(files):
    source, target = files
    documents = [f"Read this. {name} " * 40 for name in "abcdef"]
    prompts = [f"{document}Question {n}?" for document in documents for n in range(8)]
    random.Random(0).shuffle(prompts)
    source.write_text("\n".join(line(str(at), prompt=each) for at, each in enumerate(prompts)))
    run_job(source, target, echoing(seen := []), concurrency=1)
    assert len(seen) == 48 and len(list(groupby(body["prompt"][:20] for body in seen))) == 6


def test_a_job_cut_at_any_byte_resumes_with_nothing_lost_or_doubled(files):
    source, target = files
    source.write_text("\n".join([line("a", prompt="1"), "bad", "bad", line("b", prompt="2")]))
    run_job(source, target, echoing([]), concurrency=2)
    whole = target.read_bytes()
    for cut in [*range(0, len(whole), 7), len(whole) - 1, len(whole)]:
        target.write_bytes(whole[:cut])
        run_job(source, target, echoing(seen := []), concurrency=2)
        assert sorted(target.read_bytes().splitlines()) == sorted(whole.splitlines())
        assert len(seen) == min(2, 4 - whole[:cut].count(b"\n"))


@contextmanager
def stalling_proxy(cluster, answers):
    """Yields the URL of a proxy that forwards `answers` requests, and never answers the next."""
    numbers, released = count(), Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if next(numbers) >= answers:
                released.wait()
                return
            response = cluster.http.post(self.path, content=body)
            self.send_response(response.status_code)
            for name, value in response.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.content)

    with HTTPServer(("127.0.0.1", 0), Handler) as proxy:
        Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            released.set()
            proxy.shutdown()


def test_a_killed_job_resumes_against_a_server(cluster, files, tmp_path):
    source, target = files
    body = {"model": "tiny", "max_tokens": 20, "ignore_eos": True}
    source.write_text("\n".join(line(str(n), prompt=f"Line {n}", **body) for n in range(60)))
    words = ["run-batch", "-i", str(source), "-o", str(target), "--url"]
    with stalling_proxy(cluster, answers=5) as url:
        command = [script("prefixserve"), *words, url, "--concurrency", "1"]
        process = Process(command, tmp_path / "log")
        try:
            wait_for(lambda: target.exists() and target.read_text().count("\n") == 5)
        finally:
            process.kill()
    first_rows = rows(target)
    assert CliRunner().invoke(app, [*words, f"{cluster.url}/v1"]).exit_code == 0
    assert rows(target)[:5] == first_rows
    assert sorted(int(row["custom_id"]) for row in rows(target)) == list(range(60))
    assert all(row["response"]["body"]["usage"]["completion_tokens"] == 20 for row in rows(target))


def test_a_busy_server_is_waited_for_and_a_lost_one_stops_the_job(files, monkeypatch):
    source, target = files
    source.write_text(line("a", prompt="1"))
    monkeypatch.setattr(job, "_RETRY_S", 0)
    monkeypatch.setattr(job, "PATIENCE_S", -1)
    for statuses, advice in ([503, 503], "resume"), ([401], "--api-key"):
        with pytest.raises(job.Stopped, match=advice):
            run_job(source, target, echoing([], statuses), concurrency=3)
        assert not rows(target)
    assert run_job(source, target, echoing([], [429, 429]), concurrency=3).errors == 0


@pytest.mark.parametrize("content", ["notes", "notes\n", '{"id": "batch_req_of_another"}\n'])
def test_another_file_is_never_overwritten(files, content):
    source, target = files
    source.write_text(line("a", prompt="1"))
    target.write_text(content)
    with pytest.raises(ValueError, match="answers no line of this input"):
        run_job(source, target, echoing([]), concurrency=1)
    assert target.read_text() == content


def test_utf_16_is_named(files):
    source, target = files
    source.write_text(line("a", prompt="1"), "utf-16")
    with pytest.raises(ValueError, match="UTF-16"):
        run_job(source, target, echoing([]), concurrency=1)


def test_an_empty_file_is_named(files):
    source, target = files
    source.write_text("\n")
    with pytest.raises(ValueError, match="holds no request"):
        run_job(source, target, echoing([]), concurrency=1)
