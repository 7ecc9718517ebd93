"""Processed logprobs, logits, ranks and sampling masks. The oracle is transformers."""

import pytest
import torch
import transformers
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from prefixserve.kernels.reference.backend import ReferenceKernels
from support.engines import make_request, run
from support.ranks import engine_on

PROMPT = [5, 6, 7, 8] * 4  # It repeats, so that drafts are proposed.
MODES = ["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
SAMPLING = {"top_k": 40, "top_p": 0.8, "min_p": 0.02, "repetition_penalty": 1.2}
PROCESSORS = transformers.LogitsProcessorList(
    [
        RepetitionPenaltyLogitsProcessor(1.2),
        TemperatureLogitsWarper(0.7),
        TopKLogitsWarper(40),
        TopPLogitsWarper(0.8),
        MinPLogitsWarper(0.02),
    ]
)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_each_mode_gives_what_transformers_computes_in_one_batch(tiny_model, backend):
    kernels = None
    if backend == "reference":
        kernels = ReferenceKernels()
    details = {"reports_ranks": True, "reports_mask": True, "logprobs": 2, "seed": 1}
    requests = [
        make_request(PROMPT, 10, 0.7, logprobs_mode=mode, **SAMPLING, **details) for mode in MODES
    ]
    plain = make_request(PROMPT, 10, 0.7, seed=1, **SAMPLING)
    *outputs, plain_output = run(engine_on(None, tiny_model, kernels), *requests, plain)
    tokens = plain_output.deltas[0].token_ids
    ids = torch.tensor([PROMPT + tokens])
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)(ids).logits[0]

    for mode, output in zip(MODES, outputs, strict=True):
        [delta] = output.deltas
        assert delta.token_ids == tokens
        for position, (token, entry) in enumerate(zip(tokens, delta.logprobs, strict=True)):
            length = len(PROMPT) + position
            raw = logits[length - 1]
            processed = PROCESSORS(ids[:, :length], raw[None].clone())[0]
            values = processed if mode.startswith("processed") else raw
            values = values.log_softmax(0) if mode.endswith("logprobs") else values
            assert entry.logprob == pytest.approx(values[token].item(), abs=0.02)
            assert entry.top[0][0] == values.argmax()
            assert entry.top[0][1] == pytest.approx(values.max().item(), abs=0.02)
            assert entry.rank == 1 + (values > values[token]).sum()
            assert list(entry.sampling_mask) == processed.isfinite().nonzero()[:, 0].tolist()
