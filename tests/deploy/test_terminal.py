"""Other people's text cannot command a terminal, and reaches a pipe as it is."""

import io
import json
import logging
import os
import sys

import httpx
import pytest

from prefixserve.deploy.cli import console, main

# Sets the title, clears the screen, returns the cursor, starts a sequence in 8 bits, and is markup.
HOSTILE = "a\x1b]0;title\x07\x1b[2J\r\x9b31m[/bold]z"
SPELLED = r"a\u001b]0;title\u0007\u001b[2J\u000d\u009b31m[/bold]z"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def run(monkeypatch):
    """Runs a command against a server that gives `reply`. Returns its two streams' text as one."""

    def command(words, reply=None, stream=Terminal):
        monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda *_: reply())
        output = stream()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["prefixserve", *map(str, words)])
            patch.setattr(sys, "stdin", io.StringIO("Hi\n"))
            patch.setattr(sys, "stdout", output)
            patch.setattr(sys, "stderr", output)
            patch.setattr(sys, "excepthook", sys.excepthook)
            patch.setenv("COLUMNS", "300")
            with pytest.raises(SystemExit) as stop:
                main()
        return output.getvalue() + (stop.value.code if isinstance(stop.value.code, str) else "")

    factory = logging.getLogRecordFactory()
    yield command
    logging.setLogRecordFactory(factory)


def streaming(*choices):
    events = "".join(f"data: {json.dumps({'choices': [each]})}\n\n" for each in choices)
    return lambda: httpx.Response(200, text=events)


@pytest.mark.parametrize("words", [["generate", "Hi"], ["chat"]])
def test_answers_and_reasoning_are_inert_in_a_terminal_and_exact_in_a_pipe(run, words):
    reply = streaming(
        {"index": 0, "delta": {"reasoning_content": HOSTILE}},
        *({"index": 0, "delta": {"content": character}} for character in f"{HOSTILE}\té\n"),
        {"index": 1, "delta": {"content": HOSTILE}},
    )
    answers = "{0}\té\n\n---\n{0}\n"
    assert run(words, reply) == f"\x1b[2m{SPELLED}\x1b[0m" + answers.format(SPELLED)
    assert run(words, reply, io.StringIO) == HOSTILE + answers.format(HOSTILE)


@pytest.mark.parametrize("words", [["generate", "Hi"], ["chat"]])
def test_a_servers_error_is_inert(run, words):
    shown = run(words, lambda: httpx.Response(400, json={"error": {"message": HOSTILE}}))
    assert shown == f"Error: {SPELLED}\n"


def test_the_names_in_top_are_inert(run):
    labels = f'{{model="{HOSTILE}",worker="{HOSTILE}"}}'
    names = ("workers_ready", "kv_blocks_capacity", "encoder_requests_total")
    page = "".join(f"prefixserve_{name}{labels} 1\n" for name in names)
    shown = run(["top", "--once", "--interval", "0.1"], lambda: httpx.Response(200, text=page))
    assert shown.count(SPELLED) == 3 and "\x1b]" not in shown


def test_the_names_that_a_server_gives_the_simulator_are_inert(run, tmp_path):
    (trace := tmp_path / "trace.jsonl").touch()
    workers = [{"model": name, "state": "ready", "rates": {}} for name in (HOSTILE, "other")]
    words = ["simulate", trace, "--calibrate", "http://127.0.0.1:1"]
    shown = run(words, lambda: httpx.Response(200, json={"workers": workers}))
    assert "title" in shown and "\x1b]" not in shown and "\x9b" not in shown


def test_a_files_name_is_inert_and_starts_no_line_of_its_own(run, tmp_path):
    (source := tmp_path / f"{HOSTILE}\nprefixserve: done".replace("/", "")).touch()
    shown = run(["run-batch", "-i", source, "-o", tmp_path / "out", "--url", "http://127.0.0.1:1"])
    assert SPELLED.replace("/", "") + "\n  prefixserve: done holds no request" in shown


def test_a_traceback_and_any_librarys_log_are_inert(run):
    log = io.StringIO()
    logger = logging.getLogger(__name__)
    logger.addHandler(logging.StreamHandler(log))

    def reply():
        logger.error("%s", HOSTILE, exc_info=RuntimeError(HOSTILE))
        raise RuntimeError(HOSTILE)

    assert f"RuntimeError: {SPELLED}" in run(["generate", "Hi"], reply)
    assert log.getvalue() == f"{SPELLED}\nRuntimeError: {SPELLED}\n"


def test_replicas_lines_are_inert_and_their_json_keeps_its_value(capsys):
    reading, writing = os.pipe()
    record = json.dumps({"route": HOSTILE}, ensure_ascii=False)
    os.write(writing, f"prefixserve: {HOSTILE}\n{record}\n".encode())
    os.close(writing)
    console._relay(reading)
    out, err = capsys.readouterr()
    assert err == f"prefixserve: {SPELLED}\n"
    assert out.isascii() and json.loads(out) == {"route": HOSTILE}
