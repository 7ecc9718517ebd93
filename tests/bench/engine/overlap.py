"""How much of the time a stand-in device works, if each of its steps takes 6 ms.

The loop, the engine and the runner are the real ones, with their default settings. Each stream
samples, has stop strings, gets text from SmolLM2's tokenizer, and asks again when its answer ends.
Outputs are encoded for a router. The kernels do nothing, so the time that a real device's launches
take is left out. A head's drafts are all accepted there, which gives the host the most to do.
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from types import SimpleNamespace
from unittest import mock

import numpy as np
import transformers

from prefixserve.workers.building import assembly
from prefixserve.workers.common.gc_tuning import calm_collector
from prefixserve.workers.common.protocol.messages import GeneratorUpdate
from prefixserve.workers.common.transport import link
from prefixserve.workers.engine.drafting.head_costs import HeadRecord
from prefixserve.workers.engine.loop import EngineLoop
from prefixserve.workers.engine.warmup import calibrate

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import interleave, print_table, save_json
from bench.engine.scheduling import IdleKernels
from support.checkpoints import random_model, save_model, tiny_config
from support.drafting import free_heads
from support.engines import REAL_MODEL, make_engine, make_request
from support.heads import Eagle3

STEP_S, SAMPLING_S = 0.006, 0.0002
DRAFTS = 3  # for every row, if there is a head
PROMPT_TOKENS, ANSWER_TOKENS = (256, 768), (128, 384)
FIELDS = {"top_p": 0.95, "token_ids": frozenset({2}), "strings": ("\nUser:", "</answer>", "###!")}
GRAMMAR = r"start: /[^\x00]+/"


class RandomWords(IdleKernels):
    """Samples each token as often as the manual has it, by a hash of the key and the position."""

    def __init__(self, words):
        super().__init__()
        self.words = np.array(words, np.int32)

    def sample(self, logits, metadata, strategy, window, out):
        starts = metadata.starts.numpy()
        owners = np.arange(len(starts) - 1).repeat(np.diff(starts))
        positions = (metadata.positions.numpy() - starts[:-1])[owners] + np.arange(len(owners))
        mixed = (metadata.keys.numpy()[owners] + positions * 0x1E3779B97F4A7C15) >> 7
        out.tokens.numpy()[:] = tokens = self.words[(mixed * mixed >> 20) % len(self.words)]
        misses = (tokens != metadata.drafts.numpy()).nonzero()[0]
        out.counts.numpy()[:] = misses[misses.searchsorted(starts[:-1])] - starts[:-1] + 1


class StandIn:
    """A step starts once it is submitted and the one before has ended, and samples once it may."""

    asynchronous = True

    def __init__(self, runner):
        self._runner, self._last, self.steps = runner, SimpleNamespace(end=0.0), 0
        self.prepare, self.resident_adapters = runner.prepare, runner.resident_adapters

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def submit(self, step):
        future = self._runner.submit(step)
        times = self._last = SimpleNamespace(end=max(self._last.end, time.perf_counter()) + STEP_S)

        def result():
            time.sleep(max(0.0, times.end - time.perf_counter()))
            self.steps += 1
            return future.result()

        return SimpleNamespace(result=result)

    def constrain(self, constraints):
        self._runner.constrain(constraints)
        self._last.end = max(self._last.end, time.perf_counter() + SAMPLING_S)


@mock.patch.object(HeadRecord, "best_depth", lambda *_: DRAFTS)
def serve(model, words, streams, grammars, head, seconds):
    """The share of `seconds` for which the device works, in percent."""
    timing = mock.patch.object(assembly, "calibrate", lambda r, *rest: calibrate(StandIn(r), *rest))
    with timing, free_heads():
        engine = make_engine(
            model, RandomWords(words), kv_cache_gb=0.1, max_running_sequences=streams,
            max_step_tokens=8192, speculation={"draft_model": head},
        )  # fmt: skip
    device = engine.runner = StandIn(engine.runner)
    rng, ended = random.Random(0), SimpleQueue()

    def deliver(outputs):
        link.frame(GeneratorUpdate(outputs))
        for output in outputs:
            if output.finished:
                ended.put(output)

    def ask(tokens):
        grammar = GRAMMAR if rng.random() < grammars else None
        prompt, seed = rng.choices(words, k=rng.randint(*PROMPT_TOKENS)), rng.getrandbits(32)
        request = make_request(prompt, tokens, 0.8, seed=seed, grammar=grammar, **FIELDS)
        loop.submit(loop.prepare(request))

    def ask_again():
        while output := ended.get():
            assert not output.error, output.error
            ask(rng.randint(*ANSWER_TOKENS))

    loop, client = EngineLoop(engine, deliver), Thread(target=ask_again)
    for _ in range(streams):
        ask(rng.randint(1, ANSWER_TOKENS[1]))
    calm_collector()
    loop.start()
    client.start()
    time.sleep(seconds / 2)
    steps, started, before = device.steps, time.perf_counter(), engine.speculator.counts.drafted
    time.sleep(seconds)
    busy = (device.steps - steps) * STEP_S / (time.perf_counter() - started)
    drafts_each = (engine.speculator.counts.drafted - before) / (device.steps - steps) / streams
    assert head is None or drafts_each > 0.85 * DRAFTS, drafts_each  # the last tokens have fewer
    assert client.is_alive() and loop.drain()[1].running > 0.9 * streams
    ended.put(None)
    client.join()
    loop.stop()
    return 100 * busy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--json", help="where to save the figures")
    parser.add_argument("--only", default="", help="a part of the names of the loads to run")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    words = tokenizer.encode(
        (Path(__file__).parents[3] / "docs/architecture.md").read_text()[:20000]
    )
    with tempfile.TemporaryDirectory() as folder:
        shape = {"num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 16}
        target = random_model(tiny_config(vocab_size=len(tokenizer), **shape))
        model = save_model(folder, target)
        tokenizer.save_pretrained(folder)
        layers = {"num_key_value_heads": 1, "head_dim": 16}
        head = Eagle3(target, taps=(0, 1), layers=layers).save(Path(folder, "head"))
        loads = {
            "64": (64, 0.0, None),
            "256": (256, 0.0, None),
            "64, each with a grammar": (64, 1.0, None),
            "64, each with three drafts": (64, 0.0, head),
        }
        arms = {
            name: lambda load=load: serve(model, words, *load, arguments.seconds)
            for name, load in loads.items()
            if arguments.only in name
        }
        figures = interleave(arms, arguments.rounds)
    print_table(["Streams", "Device busy, %"], [(n, f"{busy:.1f}") for n, busy in figures.items()])
    save_json(arguments.json, figures)


if __name__ == "__main__":
    main()
