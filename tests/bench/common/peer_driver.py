"""Runs inside a peer's own environment: `peer_driver.py KIND SETTINGS`, with JSON settings.

It answers each line of JSON on its input with one on its output. `peers.py` starts it.
"""

import json
import os
import random
import sys
import time
from functools import partial
from itertools import count
from types import SimpleNamespace

VOCABULARY = 40_000  # prompts draw from this many tokens


def timed_generation(add, step, sequences, prompt, tokens):
    """Return the prefill's and the decoding's tokens a second.

    `step` returns how many tokens each request has been given so far.
    """
    start = time.perf_counter()
    for _ in range(sequences):
        add(random.choices(range(VOCABULARY), k=prompt), tokens + 1)
    while min(first := step()) < 1:
        pass
    prefilled, last = time.perf_counter(), first
    while min(last) <= tokens:
        last = step()
    decoding_s = time.perf_counter() - prefilled
    return sequences * prompt / (prefilled - start), (sum(last) - sum(first)) / decoding_s


def openvino(model, threads, **properties):
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    scheduler, ids = genai.SchedulerConfig(), count()
    scheduler.cache_size, scheduler.max_num_batched_tokens = 2, 2048
    properties["INFERENCE_NUM_THREADS"] = threads
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)

    def run(**shape):
        handles, given = [], []

        def add(prompt, tokens):
            config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
            handles.append(pipeline.add_request(next(ids), ov.Tensor(np.array([prompt])), config))
            given.append(0)

        def step():
            pipeline.step()
            for index, handle in enumerate(handles):
                while handle.can_read():
                    given[index] += sum(len(each.generated_ids) for each in handle.read().values())
            return list(given)

        return timed_generation(add, step, **shape)

    return run


def vllm(model, **settings):
    from vllm import LLM, SamplingParams

    engine, ids = LLM(model, **settings).llm_engine, count()

    def run(**shape):
        given = {}

        def add(prompt, tokens):
            sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
            engine.add_request(name := str(next(ids)), {"prompt_token_ids": prompt}, sampling)
            given[name] = 0

        def step():
            given.update({out.request_id: len(out.outputs[0].token_ids) for out in engine.step()})
            return list(given.values())

        return timed_generation(add, step, **shape)

    return run


def vllm_features(model, **settings):
    from features import offline_rate
    from vllm import LLM, sampling_params
    from vllm.lora.request import LoRARequest

    names = SimpleNamespace(**vars(sampling_params) | {"LoRARequest": LoRARequest})
    return partial(offline_rate, LLM(model, **settings), names)


def openvino_encoder(model, tokenizer, cut, threads, precision):
    """From texts to unit vectors, in batches of texts of about the same length."""
    import numpy as np
    import openvino as ov
    from tokenizers import Tokenizer

    properties = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = ov.Core().compile_model(model, "CPU", properties).create_infer_request()
    tokenizer = Tokenizer.from_file(tokenizer)
    tokenizer.no_padding()
    tokenizer.enable_truncation(cut)

    def embed(rows):
        ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
        for padded, row in zip(ids, rows, strict=True):
            padded[: len(row)] = row
        mask = (ids > 0).astype(np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        hidden = request.infer(inputs, share_inputs=True, share_outputs=True)[0]
        sums = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def run(requests, batch):
        start = time.perf_counter()
        for texts in requests:
            rows = sorted((each.ids for each in tokenizer.encode_batch_fast(texts)), key=len)
            for at in range(0, len(rows), batch):
                embed(rows[at : at + batch])
        return sum(map(len, requests)) / (time.perf_counter() - start)

    return run


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The peers log to their standard output.
    kinds = {kind.__name__: kind for kind in (openvino, vllm, vllm_features, openvino_encoder)}
    run = kinds[sys.argv[1]](**json.loads(sys.argv[2]))
    for line in sys.stdin:
        print(json.dumps(run(**json.loads(line))), file=answers)


if __name__ == "__main__":
    main()
