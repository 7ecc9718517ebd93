"""Have Codex CLI or Claude Code complete a turn that runs a tool, and report the cached share.

The server is this process: the real API, front end, engine and prefix cache, on a one-layer model
with random weights and the tokenizer and template of MODEL. The engine computes each prompt, and
a script replaces its answers. The client gets an empty home folder and a cleared environment; run
this where only loopback is reachable. Exits with 1 unless the turn completed with 90% cached.

    PYTHONPATH=tests python tests/bench/conformance/coding_agents.py codex PROGRAM MODEL
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from prefixserve.workers.common.protocol.outputs import Delta, Output
from prefixserve.workers.models.checkpoint import Checkpoint
from prefixserve.workers.serving.in_process import InProcessGenerator

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.agent_replies import call
from support.api_server import ApiServer, generating_model
from support.checkpoints import random_model, tiny_config
from support.engines import make_engine

CONTEXT = 65536
SECRET, ANSWER = "The key is under the mat.", "I have read both notes."
TASK = "Read the two notes in this folder."
CODEX_CONFIG = f"""
model = "local"
model_context_window = {CONTEXT}
model_provider = "local"
check_for_update_on_startup = false
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.apps = false
features.plugins = false

[model_providers.local]
name = "prefixserve"
base_url = "URL/v1"
wire_api = "responses"
env_key = "PREFIXSERVE_API_KEY"
"""


def codex(home, work, url):
    """The client's arguments, its environment, and what the model says in turn."""
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(CODEX_CONFIG.replace("URL", url))
    calls = [call("exec_command", cmd=f"cat {name}.txt") for name in "ab"]
    return ["exec", "--skip-git-repo-check", TASK], {"PREFIXSERVE_API_KEY": "none"}, calls


def claude(home, work, url):
    models = ("MODEL", *(f"DEFAULT_{size}_MODEL" for size in ("HAIKU", "SONNET", "OPUS")))
    environment = {f"ANTHROPIC_{name}": "local" for name in models} | {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "none",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "4096",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
    }
    calls = [call("Read", file_path=str(work / f"{name}.txt")) for name in "ab"]
    settings = json.dumps({"skipWebFetchPreflight": True})
    return ["--settings", settings, "-p", TASK], environment, calls


class Dubbed:
    """A `Generator` whose engine computes each prompt, and whose answers are `lines`."""

    worker_id = "dubbed"

    def __init__(self, generator, tokenizer):
        self._generator, self._tokenizer, self.worker_info = (
            generator,
            tokenizer,
            generator.worker_info,
        )
        self.lines, self.prompts, self.cached = [], [], []

    def session(self, frontend):
        return self

    async def generate(self, request, timeout_s):
        brief = replace(request, stops=replace(request.stops, max_tokens=1), grammar=None)
        self._stream = await self._generator.generate(brief, timeout_s)
        self.prompts.append(request.prompt)
        return self

    async def __aiter__(self):
        first, *_ = [output async for output in self._stream]
        self.cached.append(first.prefill.cached_tokens)
        yield Output(first.request_id, prefill=first.prefill)
        line = self.lines.pop(0) if self.lines else ANSWER
        for token in self._tokenizer.encode(line, add_special_tokens=False):
            yield Output(first.request_id, [Delta(0, [token], self._tokenizer.decode([token]))])
        yield Output(first.request_id, [Delta(0, [], "", None, "stop")], finished=True)

    def close(self):
        self._stream.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("client", choices=["codex", "claude"])
    parser.add_argument("program", type=Path)
    parser.add_argument("model", help="Its tool format must be Hermes, or the fallback.")
    options = parser.parse_args()
    tokenizer = Checkpoint.open(options.model, None, weights=False).tokenizer
    with tempfile.TemporaryDirectory() as scratch:
        model, home, work = (Path(scratch, name) for name in ("model", "home", "work"))
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
        config = tiny_config(vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, **sizes)
        random_model(config).save_pretrained(model)
        tokenizer.save_pretrained(model)
        home.mkdir()
        work.mkdir()
        (work / "a.txt").write_text("See the other note.\n")
        (work / "b.txt").write_text(f"{SECRET}\n")
        with InProcessGenerator(make_engine(str(model), kv_cache_gb=0.2)) as generator:
            dubbed = Dubbed(generator, tokenizer)
            with ApiServer(generating_model(str(model), dubbed, "local")) as server:
                set_up = {"codex": codex, "claude": claude}[options.client]
                arguments, environment, dubbed.lines = set_up(home, work, server.url)
                done = subprocess.run(
                    [options.program.absolute(), *arguments],
                    cwd=work,
                    env={"HOME": str(home), "PATH": "/usr/local/bin:/usr/bin:/bin"} | environment,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    timeout=240,
                )
    print(done.stderr, done.stdout, sep="")
    shares = [hit / len(prompt) for hit, prompt in zip(dubbed.cached, dubbed.prompts, strict=True)]
    for prompt, share in zip(dubbed.prompts, shares, strict=True):
        print(f"{len(prompt)} prompt tokens, {share:.1%} cached")
    ran = bool(dubbed.prompts) and SECRET in tokenizer.decode(dubbed.prompts[-1])
    print(
        f"exit status {done.returncode}; the tool ran: {ran}; refused: {server.operations.refusals}"
    )
    return ran and done.returncode == 0 and ANSWER in done.stdout and min(shares[1:]) >= 0.9


if __name__ == "__main__":
    sys.exit(not main())
