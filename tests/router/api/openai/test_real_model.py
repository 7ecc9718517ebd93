"""SmolLM2-135M-Instruct, used as its users would."""

from typing import Literal

import pytest
from pydantic import BaseModel, Field

from support.local import local_server

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def client():
    with local_server(NAME, NAME, kv_cache_gb=0.1) as server:
        yield server.client


def test_a_second_turn_streams_and_reuses_the_first(client):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    options = {"model": NAME, "temperature": 0, "max_tokens": 30}
    first = client.chat.completions.create(messages=messages, **options)
    assert "Paris" in first.choices[0].message.content
    messages += [first.choices[0].message, {"role": "user", "content": "And of Italy?"}]
    *chunks, last = client.chat.completions.create(
        messages=messages, stream=True, stream_options={"include_usage": True}, **options
    )
    assert "Rome" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert last.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 16


def test_the_sdk_parses_an_answer_into_a_pydantic_model(client):
    class Capital(BaseModel):
        city: Literal["Berlin", "Paris", "Rome"]
        millions: int = Field(ge=0, le=99)

    messages = [{"role": "user", "content": "Describe Paris, the capital of France, in JSON."}]
    reply = client.chat.completions.parse(
        model=NAME, messages=messages, response_format=Capital, temperature=0, max_tokens=80
    )
    assert reply.choices[0].message.parsed.city == "Paris"
