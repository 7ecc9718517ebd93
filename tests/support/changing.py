"""Tiny models that differ, and a client that knows what each of them should answer."""

import json
from pathlib import Path

from prefixserve import LLM, SamplingParams
from support.checkpoints import save_tiny_model

PROMPTS = [f"{number} seas at the other end of the old road" * 3 for number in range(4)]
TOKENS = 24
LONG = {"prompt": [3 + position % 250 for position in range(960)], "max_tokens": 1}
SMALL = {"kv_cache_gb": 0.01, "threads": 1}


def save_variant(folder, seed):
    """A tiny model with weights of its own. An odd seed also gives it another tokenizer."""
    saved = save_tiny_model(folder, seed=seed)
    if seed % 2:
        file = Path(saved) / "tokenizer.json"
        tokenizer = json.loads(file.read_text())
        vocabulary = tokenizer["model"]["vocab"]
        plain = [piece for piece in vocabulary if not piece.startswith("<|")]
        vocabulary.update(zip(plain, [vocabulary[piece] for piece in reversed(plain)], strict=True))
        file.write_text(json.dumps(tokenizer))
    return str(saved)


def answers_alone(folder):
    """The answer to each prompt, from the model on its own in this process."""
    options = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    with LLM(folder, **SMALL) as llm:
        return [result.outputs[0].text for result in llm.generate(PROMPTS, options, use_tqdm=False)]


def body(name, prompt=0, **fields):
    fixed = {"temperature": 0, "max_tokens": TOKENS, "ignore_eos": True}
    return {"model": name, "prompt": PROMPTS[prompt]} | fixed | fields


def ask(server, name, prompt=0):
    response = server.http.post("/v1/completions", json=body(name, prompt))
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def cached_tokens(server, name):
    """Those of a prompt that is long enough to be loaded from a tier rather than computed."""
    reply = server.http.post("/v1/completions", json=body(name, prompt=0) | LONG).json()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def load(server, name, folder, **settings):
    entry = {"model": folder, "served_model_name": name} | SMALL | settings
    return server.http.post("/models/load", json=entry)


def states(server):
    """The state of each model by name. While one is replaced, that of the one listed last."""
    listed = server.http.get("/models").raise_for_status().json()["data"]
    return {model["id"]: model["state"] for model in listed}
