"""Checks a tiny checkpoint against transformers, on any back end."""

import random
from unittest import mock

import torch
import transformers

from prefixserve.workers.building import assembly
from support.backends import ON_GPU, backend
from support.checkpoints import VOCABULARY
from support.engines import make_engine, make_request, run
from support.fake_runner import FixedCosts

BACKENDS = ["cuda"] if ON_GPU else ["cpu", "reference", "emulated"]


def assert_matches_transformers(folder, name=BACKENDS[0], oracle=None, samples=1, **settings):
    """Over a chunked prompt several windows long, and the tokens decoded after it.

    Emulation is slow, so it gets 40 tokens: keep windows under that. Returns the engine.
    """
    oracle = (oracle or transformers.AutoModelForCausalLM.from_pretrained(folder)).eval()
    prompt_tokens, new_tokens, step_tokens = (37, 3, 24) if name == "emulated" else (120, 20, 50)
    defaults = {
        "max_step_tokens": step_tokens,
        "max_running_sequences": 4,
        "graphs": {"batch_sizes": (samples,), "token_counts": (2,)},
    }
    with mock.patch.object(assembly, "calibrate", lambda *_: FixedCosts()):
        engine = make_engine(folder, backend(f"{name}-float32"), **defaults | settings)

    prompt = random.Random(0).choices(range(3, VOCABULARY - 9), k=prompt_tokens)
    scored = {"logprobs": VOCABULARY, "prompt_logprobs": True}
    temperature = 0.0 if samples == 1 else 1.0
    [output] = run(engine, make_request(prompt, new_tokens, temperature, samples, **scored))
    assert [len(delta.token_ids) for delta in output.deltas] == [new_tokens] * samples
    for delta in output.deltas:
        entries = output.prefill.logprobs + delta.logprobs
        ours = torch.tensor([[value for _, value in sorted(entry.top)] for entry in entries])
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + delta.token_ids])).logits
        torch.testing.assert_close(ours, logits[0, :-1].log_softmax(-1), atol=1e-3, rtol=0)
    return engine


def has_same_bits_in_a_batch(engine):
    """Return whether a prompt's logprobs are the same alone, and cut differently among others."""
    prompts = [random.Random(n).choices(range(3, VOCABULARY - 9), k=n) for n in (23, 1, 37)]
    scored = {"logprobs": 5, "prompt_logprobs": True}
    [alone] = run(engine, make_request(prompts[0], 6, **scored))
    *_, among = run(engine, *(make_request(prompt, 6, **scored) for prompt in prompts[::-1]))
    return (alone.prefill.logprobs, alone.deltas) == (among.prefill.logprobs, among.deltas)
