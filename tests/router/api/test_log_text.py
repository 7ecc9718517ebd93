"""A client's or a model's text cannot break, forge or flood a log."""

import json
import logging
import os
from select import PIPE_BUF

import pytest

from prefixserve.router.log_context import LogContext, request_log
from prefixserve.workers.common import logs

HOSTILE = '\x1b[2J\x9b31m\u202e\x7f\r\n{"time":0,"tenant":"forged"}\n'


@pytest.fixture
def piped(tmp_path, monkeypatch):
    """Logs as a replica of `prefixserve serve` does. Returns the lines that the pipe holds."""
    os.mkfifo(path := tmp_path / "log")
    reader = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    monkeypatch.setenv(logs.PIPE_VARIABLE, str(path))
    monkeypatch.setenv(logs.LEVEL_VARIABLE, "INFO")
    monkeypatch.setattr(logging.lastResort, "formatter", None)
    levels = {each: each.level for each in (logging.getLogger("prefixserve"), request_log)}
    for logger in levels:
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "propagate", True)

    def start():
        logs.route_logs()
        logs.show_bare(request_log)
        return lambda: os.read(reader, 2**20).decode().split("\n")[:-1]

    yield start
    for logger, level in levels.items():
        logger.setLevel(level)
    os.close(reader)


def is_plain(line):
    return line.isprintable() and len(line.encode()) < PIPE_BUF


def test_a_huge_request_id_spoils_no_other_line(api, piped):
    read = piped()
    sent = [b"x" * 70_000, b"a\x9b31m\tb", *(b"job-%d" % number for number in range(20))]
    ids = [api.http.get("/none", headers={"x-request-id": each}) for each in sent]
    ids = [response.headers["x-request-id"] for response in ids]
    api.http.get("/health")  # by its answer, the request before it has been logged
    assert ids[:3] == ["x" * 256, "a%9B31m%09b", "job-0"]
    assert [json.loads(line)["request_id"] for line in read()] == ids


def test_paths_and_names_are_bounded_and_escaped(api, piped):
    read = piped()
    api.http.get("/%1B[2J%C2%9B%0A" + "%F0%9F%98%80" * 5000)
    api.http.get("/health")
    LogContext("GET " + '"' * 999, "\\" * 999).log(model="\x01" * 999, tenant="\U0001f600" * 64)
    LogContext().log(model=HOSTILE + "\ud800")
    lines = read()
    assert all(map(is_plain, lines))
    path, _, name = map(json.loads, lines)
    assert path["route"].startswith("GET /%1B[2J%C2%9B%0A") and name["model"] == HOSTILE + "?"


def test_an_error_that_quotes_a_client_forges_no_line(piped):
    read, logger = piped(), logging.getLogger("prefixserve.anything")
    logger.warning("The template said %s", HOSTILE + "\U0001f600" * 70_000)
    logger.error("It failed", exc_info=ValueError(HOSTILE * 10_000))
    warning, error, *traceback = lines = read()
    assert all(map(is_plain, lines)) and len(lines) < 300
    assert warning.startswith(r"prefixserve: The template said \x1b[2J\x9b31m\u202e\x7f\r\n{")
    assert error == "prefixserve: It failed" and all(line.startswith("  ") for line in traceback)


def test_a_librarys_lines_are_escaped_too(piped, capsys):
    piped()
    logging.lastResort.handle(logging.makeLogRecord({"msg": HOSTILE}))
    assert is_plain(capsys.readouterr().err.removesuffix("\n"))
