import math
from array import array
from dataclasses import replace

import numpy as np
import pytest

from prefixserve.workers.common.protocol import errors
from prefixserve.workers.common.protocol.messages import Generate, GeneratorUpdate
from prefixserve.workers.common.protocol.outputs import Delta, Output, Prefill, TokenLogprobs
from prefixserve.workers.common.protocol.requests import (
    Adapter,
    Beams,
    Media,
    Progress,
    Request,
    Sampling,
    Stops,
)
from prefixserve.workers.common.transport.codec import pack, unpack

REQUEST = Request(
    "r",
    [1, 2, 3],
    Stops(5, 1, frozenset({2}), ((3, 4),), ("é",)),
    Sampling((0.0, 0.1 + 0.2), 2**64 - 1, logit_bias={7: -math.inf}),
    Beams(2, early_stopping="never"),
    adapter=Adapter("sql", b"\xff\x00", "/adapters/sql"),
    media=(Media(b"digest", 1, 2, b"\x89PNG"),),
    resume=(Progress((1,), True),),
)


def cross(message):
    return unpack(pack(message), type(message))


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"salt": "\ud800"},
        {"stops": Stops(1, strings=("\ud83d" + chr(0xDE00),))},  # two halves, not one character
        {"sampling": Sampling(seed=2**64)},
        {"sampling": Sampling(seed=-(2**63) - 1)},
    ],
)
def test_a_request_arrives_as_it_was_sent(change):
    command = Generate("r", replace(REQUEST, **change))
    assert cross(command) == command


@pytest.mark.parametrize("prompt", [range(3), array("i", [0, 1, 2]), list(np.arange(3))])
def test_a_prompt_may_be_any_sequence_of_integers(prompt):
    assert cross(Generate("r", replace(REQUEST, prompt=prompt))).request.prompt == [0, 1, 2]


@pytest.mark.parametrize("text", ["a", "\ud800"])
@pytest.mark.parametrize("value", [math.nan, -math.inf, math.inf, -0.0, -5e-324, -0.1 - 0.2])
def test_logprobs_keep_their_values(value, text):
    logprobs = [TokenLogprobs(value, ((3, value),))]
    output = Output("r", [Delta(0, [3], text, logprobs, "stop", value)], Prefill(0, 0.0, logprobs))
    assert repr(cross(GeneratorUpdate([output])).outputs) == repr([output])


@pytest.mark.parametrize("message", ["no", "no \udce9"])
@pytest.mark.parametrize(
    "name",
    [
        "RequestError",
        *(
            k.__name__
            for k in errors.RequestError.__subclasses__()
            if k.__module__ == errors.__name__
        ),
    ],
)
def test_an_error_keeps_its_kind_message_and_field(name, message):
    kind = getattr(errors, name)
    error = cross(GeneratorUpdate([Output("r", error=kind(message, "n"))])).outputs[0].error
    assert (type(error), error.message, error.param) == (kind, message, "n")
