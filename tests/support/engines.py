"""Engines without Ray, and requests run on them to the end."""

import os
from itertools import count

from prefixserve.configs.engine import EngineSettings
from prefixserve.workers.building.assembly import build_engine
from prefixserve.workers.common.protocol.requests import Request, Sampling, Stops

ON_GPU = os.environ.get("PREFIXSERVE_TEST_GPU") == "1"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ids = count()


def make_engine(model, kernels=None, **settings):
    defaults = {"device": "cuda" if ON_GPU else "cpu", "threads": 1, "kv_cache_gb": 0.02}
    return build_engine(EngineSettings(model=model, **defaults | settings), kernels=kernels)


def make_request(prompt, max_tokens=16, temperature=0.0, n=1, **fields):
    """Each of `fields` goes to whichever of Sampling, Stops and Request has it."""
    sampling, stops = (
        {name: fields.pop(name) for name in list(fields) if name in part.__dataclass_fields__}
        for part in (Sampling, Stops)
    )
    return Request(
        id=f"request-{next(_ids)}",
        prompt=list(prompt),
        stops=Stops(max_tokens, **stops),
        sampling=Sampling(**{"temperatures": (temperature,) * n} | sampling),
        **fields,
    )


def merge(merged, outputs):
    for output in outputs:
        if output.request_id in merged:
            merged[output.request_id].extend(output)
        else:
            merged[output.request_id] = output
        merged[output.request_id].deltas.sort(key=lambda delta: delta.index)


def run(engine, *requests):
    """Run requests together. Return each one's outputs merged, with a delta for each answer."""
    for request in requests:
        engine.add(engine.prepare(request))
    merged = {}
    while not engine.idle:
        merge(merged, engine.step())
    return [merged[request.id] for request in requests]


def answer(engine, prompt, max_tokens=16, **fields):
    """The first answer to one request."""
    [output] = run(engine, make_request(prompt, max_tokens, **fields))
    assert output.error is None
    return output.deltas[0]
