"""Over HTTP, on a real local cluster with two routers."""

import asyncio
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from threading import Barrier

import openai
import pytest

from support.cluster import ENCODER, kill, wait_for

LONG = {"max_tokens": 1500, "extra_body": {"ignore_eos": True, "speculative": False}}
NUMBERS = {"type": "array", "items": {"type": "integer"}, "minItems": 2000}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "numbers", "schema": NUMBERS}}


def user(text):
    return [{"role": "user", "content": text}]


def chat(cluster, messages, model="tiny", **options):
    """The worker's id, and the reply."""
    create = cluster.client.chat.completions.with_raw_response.create
    raw = create(model=model, messages=messages, **{"max_tokens": 8, "seed": 0} | options)
    return raw.headers["x-worker-id"], raw.parse()


def read(stream):
    """Each choice's text, and the usage."""
    texts = {}
    for chunk in stream:
        for choice in chunk.choices:
            texts[choice.index] = texts.get(choice.index, "") + (choice.delta.content or "")
    return texts, chunk.usage.prompt_tokens, chunk.usage.completion_tokens


def streamed(cluster, text, **options):
    return chat(cluster, user(text), stream=True, stream_options={"include_usage": True}, **options)


def post_and_hold(cluster, body):
    """A connection that has sent its request and reads nothing."""
    data = json.dumps(body).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection = socket.create_connection(("127.0.0.1", cluster.port))
    connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    return connection


def is_idle(cluster):
    figures = ("requests_running", "requests_waiting", "blocks_used")
    return not any(worker[figure] for worker in cluster.workers() for figure in figures)


def steps_taken(cluster):
    return cluster.metric("batch_size_count", model="other")


def test_each_model_is_listed_and_has_its_own_workers(cluster):
    assert [model.id for model in cluster.client.models.list()] == ["tiny", "other", ENCODER]
    for model in ("tiny", "other"):
        worker_id, reply = chat(cluster, user("Hello"), model)
        assert reply.model == model
        assert worker_id in [worker["id"] for worker in cluster.workers(model)]
    with pytest.raises(openai.NotFoundError, match="tiny"):
        chat(cluster, user("Hello"), "absent")


def test_a_worker_of_two_ranks_gives_the_logprobs_of_one(cluster):
    ours, expected = (
        chat(cluster, user("Hello"), model, logprobs=True, top_logprobs=5)[1].choices
        for model in ("other", "tiny")
    )
    assert ours == expected


def test_a_second_turn_finds_the_first_through_either_router(cluster):
    for topic in range(8):
        messages = user(f"{topic} is the topic, " * 40)
        holder, first = chat(cluster, messages)
        messages += [{"role": "assistant", "content": "Yes."}, *user("Go on.")]
        worker_id, second = chat(cluster, messages)
        assert worker_id == holder
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 16


def test_requests_with_one_prefix_spread_over_the_workers(cluster):
    def ask(number):
        return chat(cluster, user("A shared preamble. " * 10 + str(number)), max_tokens=200)[0]

    with ThreadPoolExecutor(24) as pool:
        assert len(set(pool.map(ask, range(48)))) == 2


def test_a_streamed_prompt_that_is_too_long_gets_a_real_400(cluster):
    with pytest.raises(openai.BadRequestError, match=r"2048.*3000"):
        cluster.client.completions.create(model="tiny", prompt=[5] * 3000, stream=True)


def test_the_counters_of_all_routers_add_up_to_the_usage(cluster):
    names = ("prompt_tokens_total", "cached_tokens_total", "generation_tokens_total")
    before = [cluster.metric(name) for name in (*names, "requests_total")]
    usages = [chat(cluster, user("Count these words. " * 9), n=2)[1].usage for _ in range(12)]
    after = [cluster.metric(name) for name in (*names, "requests_total")]
    assert [now - then for now, then in zip(after, before, strict=True)] == [
        sum(usage.prompt_tokens for usage in usages),
        sum(usage.prompt_tokens_details.cached_tokens for usage in usages),
        sum(usage.completion_tokens for usage in usages),
        12,
    ]
    assert {s.labels["router"] for s in cluster.samples() if "router" in s.labels} == {"0", "1"}


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_the_metrics(cluster):
    page = cluster.http.get("/metrics").content
    checked = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True)
    assert (checked.returncode, checked.stderr) == (0, b"")


def test_a_request_logs_one_line_without_its_text(cluster):
    worker_id, reply = chat(cluster, user("A confidential remark"))
    [line] = wait_for(lambda: [x for x in cluster.process.output().splitlines() if reply.id in x])
    logged = json.loads(line[line.index("{") :])
    assert (logged["worker"], logged["prompt_tokens"]) == (worker_id, reply.usage.prompt_tokens)
    assert "confidential" not in cluster.process.output()


@pytest.mark.parametrize("stream", [True, False])
def test_clients_that_leave_while_running_or_queued_free_everything(cluster, stream):
    """The requests run one at a time, so all of them would take the worker 12,000 steps."""

    def ended(outcome):
        return cluster.metric("requests_total", model="other", outcome=outcome)

    def arrived():
        figures = ("requests_running", "requests_waiting")
        return ended("length") - finished + sum(cluster.metric(f, model="other") for f in figures)

    cancelled, finished, steps = ended("cancelled"), ended("length"), steps_taken(cluster)
    body = {"model": "other", "prompt": "Hi", "n": 4, "max_tokens": 2000, "ignore_eos": True}
    body |= {"stream": stream, "speculative": False}
    connections = [post_and_hold(cluster, body) for _ in range(6)]
    wait_for(lambda: arrived() >= 6)
    for connection in connections:
        connection.close()
    wait_for(lambda: ended("cancelled") + ended("length") == cancelled + finished + 6)
    wait_for(lambda: is_idle(cluster))
    assert ended("cancelled") > cancelled and steps_taken(cluster) - steps < 5 * 2000


def test_a_timeout_gives_a_408_and_frees_everything(cluster):
    """A worker that went on would be idle in the end too, but only after 2,000 steps."""
    steps, fields = steps_taken(cluster), LONG["extra_body"] | {"timeout": 0.05}
    with pytest.raises(openai.APIStatusError) as raised:
        chat(cluster, user("Hi"), "other", max_tokens=2000, extra_body=fields)
    assert raised.value.status_code == 408
    chat(cluster, user("Hi"), "other", n=4, max_tokens=1)  # runs only when the worker is empty
    wait_for(lambda: is_idle(cluster))
    assert steps_taken(cluster) - steps < 2000


def test_of_a_thousand_requests_at_once_the_excess_gets_429_and_nothing_restarts(cluster):
    body = json.dumps({"model": "other", "prompt": "Hi", "max_tokens": 100, "ignore_eos": True})
    post = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}"

    async def send(text):
        reader, writer = await asyncio.open_connection("127.0.0.1", cluster.port)
        writer.write(text.encode())
        response = await reader.read()
        writer.close()
        return int(response.split()[1]), b"retry-after" in response.lower()

    async def burst():
        return await asyncio.gather(*map(send, [post] * 999 + ["GET /health HTTP/1.0\r\n\r\n"]))

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    before = {worker["id"] for worker in cluster.workers()}
    *answers, health = asyncio.run(burst())
    assert health[0] == 200
    assert Counter(answers).keys() == {(200, False), (429, True)}
    assert {worker["id"] for worker in cluster.workers()} == before


def test_the_streams_of_killed_workers_go_on_unchanged(cluster):
    beams = LONG["extra_body"] | {"use_beam_search": True, "beam_width": 2}
    cases = [
        LONG | {"temperature": 0},
        LONG | {"n": 2, "frequency_penalty": 0.5, "stop": ["e t never"]},
        LONG | {"response_format": SCHEMA, "extra_body": {"speculative": False}},
        LONG | {"extra_body": beams},
    ]
    workers = cluster.wait_for_workers("tiny", 2)
    failovers = cluster.metric("failovers_total")

    def run(case):
        return read(streamed(cluster, "Tell me.", **case)[1])

    def kill_all():
        for worker in workers:
            kill(worker)

    def run_and_interrupt(case):
        """The last stream to begin kills the workers itself: a poll could come too late."""
        stream = streamed(cluster, "Tell me.", **case)[1]
        first = next(stream)
        all_begun.wait()
        return read(chain([first], stream))

    all_begun = Barrier(len(cases), kill_all, timeout=120)
    with ThreadPoolExecutor(len(cases)) as pool:
        assert list(pool.map(run_and_interrupt, cases)) == list(pool.map(run, cases))
    assert cluster.metric("failovers_total") >= failovers + len(cases)


def test_a_frozen_worker_is_left_behind_and_replaced(cluster):
    expected = read(streamed(cluster, "Tell me.", **LONG)[1])

    def freeze_the_worker_of_a_stream():
        """Returns the number of failovers, which is 0 if the answer was finished by then."""
        workers = {worker["id"]: worker for worker in cluster.wait_for_workers("tiny", 2)}
        failovers = cluster.metric("failovers_total")
        worker_id, stream = streamed(cluster, "Tell me.", **LONG)
        kill(workers[worker_id], signal.SIGSTOP)
        assert cluster.metric("workers_ready", model="other") == 1  # the page still answers
        assert read(stream) == expected
        wait_for(lambda: workers[worker_id]["pid"] not in [p.pid for p in cluster.process.family()])
        assert worker_id not in [worker["id"] for worker in cluster.wait_for_workers("tiny", 2)]
        return cluster.metric("failovers_total") - failovers

    attempts = (freeze_the_worker_of_a_stream() for _ in range(5))
    assert next(filter(None, attempts), 0) == 1


def test_restarted_routers_recover_who_holds_what(cluster):
    prompts = [user(f"{topic} is remembered, " * 40) for topic in range(6)]
    holders = [chat(cluster, prompt)[0] for prompt in prompts]
    cluster.restart_routers()
    replies = [chat(cluster, prompt) for prompt in prompts]
    assert [worker_id for worker_id, _ in replies] == holders
    hits = [reply.usage.prompt_tokens_details.cached_tokens for _, reply in replies]
    assert hits == [(reply.usage.prompt_tokens - 1) // 16 * 16 for _, reply in replies]
    # A page leaves out a router that takes over a second to answer.
    wait_for(lambda: cluster.metric("cached_tokens_total") == sum(hits), 20)
    wait_for(lambda: cluster.metric("predicted_cached_tokens_total") == sum(hits), 20)


def test_workers_run_at_the_priority_of_whoever_started_them(cluster):
    assert {os.getpriority(os.PRIO_PROCESS, w["pid"]) for w in cluster.workers()} == {os.nice(0)}
