import socket

import pytest
import typer
from typer.testing import CliRunner

from prefixserve.configs.access import API_KEYS_VARIABLE
from prefixserve.deploy.cli import client
from prefixserve.workers.common.protocol.errors import Unavailable
from support.api_server import ApiServer, generating_model
from support.checkpoints import tiny_tokenizer
from support.scripted import Scripted

app = typer.Typer()
app.command()(client.generate)
app.command()(client.chat)


@pytest.fixture
def script():
    return Scripted()


@pytest.fixture
def run(tiny_model, script, monkeypatch):
    monkeypatch.setenv(API_KEYS_VARIABLE, "key")
    with ApiServer(generating_model(tiny_model, script)) as server:
        env = {"PREFIXSERVE_URL": f"{server.url}/v1/", "PREFIXSERVE_API_KEY": "key"}
        yield lambda *arguments, stdin=None: CliRunner().invoke(app, arguments, stdin, env)


def prompts(script):
    return [tiny_tokenizer().decode(request.prompt) for request in script.requests]


def test_generate_prints_the_answer_and_passes_its_options_on(run, script):
    script.script = ["Hello\u2028", "there"]
    result = run("generate", "Hi", "--temperature", "0", "--stop", "a", "--set", "min_p=0.5")
    assert (result.exit_code, result.stdout) == (0, "Hello\u2028there\n")
    assert (script.last.sampling.temperatures, script.last.sampling.min_p) == ((0,), 0.5)
    assert script.last.stops.strings == ("a",) and "user\nHi" in prompts(script)[0]


def test_generate_continues_raw_text_from_standard_input_several_times(run, script):
    result = run("generate", "-", "--raw", "-n", "2", stdin="Once")
    assert (result.stdout, prompts(script)) == ("Hello there\n---\nHello there\n", ["Once"])


def test_a_failure_is_one_line_and_a_non_zero_exit(run, script):
    script.script = ["Hel", Unavailable("The worker died.")]
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for options, said in [
            (["--top-p", "3"], "top_p is 3"),
            (["--api-key", "wrong"], "API key"),
            (["--url", f"http://127.0.0.1:{unheard.getsockname()[1]}"], "running?"),
            ([], "The worker died."),
        ]:
            result = run("generate", "Hi", *options)
            assert result.exit_code == 1
            assert said in result.stderr and result.stderr.count("\n") == 1


def test_chat_remembers_the_conversation_until_it_is_cleared(run, script):
    result = run("chat", "--system", "Be kind.", stdin="one\n\ntwo\n/clear\nthree\n/exit\nfour\n")
    assert (result.exit_code, result.stdout) == (0, "Hello there\n" * 3)
    _, second, third = prompts(script)
    assert all(text in second for text in ("Be kind.", "one", "Hello there", "two"))
    assert "Be kind." in third and "one" not in third
