"""Have Codex CLI or Claude Code complete a turn that runs a tool, and report the cached share.

The server is this process: the real API, front end, engine and prefix cache, on a one-layer model
with random weights and the tokenizer and template of MODEL. The engine computes each prompt, and
a script replaces its answers. The client gets an empty home folder and a cleared environment; run
this where only loopback is reachable. Exits with 1 unless the turn completed with 90% cached.

    PYTHONPATH=tests python tests/bench/conformance/coding_agents.py codex PROGRAM MODEL

With --subagent, the client's agent hands the reading to a subagent, and must get its report.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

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
SUBTASK, REPORT = "Look into a.txt and b.txt for me.", "The second note says where the key is."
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
FEATURES

[model_providers.local]
name = "prefixserve"
base_url = "URL/v1"
wire_api = "responses"
env_key = "PREFIXSERVE_API_KEY"
"""


def codex(home, work, url, subagent):
    """The client's arguments and environment, the calls that read, and those that delegate."""
    (home / ".codex").mkdir()
    features = "features.multi_agent_v2 = true" if subagent else ""
    (home / ".codex" / "config.toml").write_text(
        CODEX_CONFIG.replace("URL", url).replace("FEATURES", features)
    )
    calls = [call("exec_command", cmd=f"cat {name}.txt") for name in "ab"]
    delegating = [
        call("collaboration__spawn_agent", task_name="reader", message=SUBTASK, fork_turns="none"),
        call("collaboration__wait_agent", timeout_ms=200_000),
    ]
    arguments = ["exec", "--skip-git-repo-check", TASK]
    return arguments, {"PREFIXSERVE_API_KEY": "none"}, calls, delegating


def claude(home, work, url, subagent):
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
    task = {"description": "Read the notes", "prompt": SUBTASK, "run_in_background": False}
    delegating = [call("Agent", subagent_type="general-purpose", **task)]
    return ["--settings", settings, "-p", TASK], environment, calls, delegating


@dataclass
class Part:
    """What one agent says in turn, and the prompts that it sent, each with its cached share."""

    lines: list[str]
    last_line: str
    prompts: list[tuple[list[int], float]] = field(default_factory=list)


class Dubbed:
    """A `Generator` whose engine computes each prompt, and whose answers are scripted."""

    def __init__(self, generator, tokenizer):
        self._generator = generator
        self._tokenizer = tokenizer
        self.worker_info = generator.worker_info
        self.agent = Part([], ANSWER)
        self.subagent = Part([], REPORT)

    def session(self, frontend):
        return self

    async def generate(self, request, timeout_s):
        text = self._tokenizer.decode(request.prompt)
        part = self.subagent if SUBTASK in text and TASK not in text else self.agent
        brief = replace(request, stops=replace(request.stops, max_tokens=1), grammar=None)
        stream = await self._generator.generate(brief, timeout_s)
        return DubbedStream(stream, request.prompt, part, self._tokenizer)


@dataclass
class DubbedStream:
    stream: Any
    prompt: list[int]
    part: Part
    tokenizer: Any
    worker_id = "dubbed"

    async def __aiter__(self):
        first, *_ = [output async for output in self.stream]
        self.part.prompts.append((self.prompt, first.prefill.cached_tokens / len(self.prompt)))
        yield Output(first.request_id, prefill=first.prefill)
        line = self.part.lines.pop(0) if self.part.lines else self.part.last_line
        for token in self.tokenizer.encode(line, add_special_tokens=False):
            yield Output(first.request_id, [Delta(0, [token], self.tokenizer.decode([token]))])
        yield Output(first.request_id, [Delta(0, [], "", None, "stop")], finished=True)

    def close(self):
        self.stream.close()


def has_read(name, part, text, tokenizer):
    """Print an agent's prompts. Return whether it has read `text`, with 90% cached on the way."""
    for prompt, share in part.prompts:
        print(f"{name}: {len(prompt)} prompt tokens, {share:.1%} cached")
    read = bool(part.prompts) and text in tokenizer.decode(part.prompts[-1][0])
    print(f"{name} has read {text!r}: {read}")
    return read and all(share >= 0.9 for _, share in part.prompts[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("client", choices=["codex", "claude"])
    parser.add_argument("program", type=Path)
    parser.add_argument("model", help="Its tool format must be Hermes, or the fallback.")
    parser.add_argument("--subagent", action="store_true")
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
                arguments, environment, reading, delegating = set_up(
                    home, work, server.url, options.subagent
                )
                dubbed.agent.lines = delegating if options.subagent else reading
                dubbed.subagent.lines = reading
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
    checks = [has_read("agent", dubbed.agent, REPORT if options.subagent else SECRET, tokenizer)]
    if options.subagent:
        checks.append(has_read("subagent", dubbed.subagent, SECRET, tokenizer))
    print(f"exit status {done.returncode}; refused: {server.operations.refusals}")
    return all(checks) and done.returncode == 0 and ANSWER in done.stdout


if __name__ == "__main__":
    sys.exit(not main())
