"""`mm_processor_kwargs`, and a tool's image whose damage only a worker finds."""

import pytest

from prefixserve import LLM, SamplingParams
from prefixserve.configs.images import ImageSettings, ProcessorOptions
from prefixserve.router.frontend.images.vision import Vision
from prefixserve.workers.common.protocol.errors import InvalidRequest
from support.api_server import ApiServer, generating_model
from support.images import encoded, image_part, noise, turn
from support.local import local_server
from support.scripted import Scripted
from support.vision_families import ServedFamily

PICTURE = noise(1, (101, 77))
CUT_SHORT = encoded(PICTURE)[:2000]


@pytest.mark.parametrize(
    ("name", "options"), [("qwen3_vl", {"max_pixels": 1024}), ("gemma4", {"max_soft_tokens": 140})]
)
def test_processor_options_size_an_image_as_in_transformers(tmp_path, monkeypatch, name, options):
    family = ServedFamily(name, tmp_path)
    oracle, plain = family.oracle, family.vision
    usual, _ = family.prompt(PICTURE)
    theirs = options
    if "max_pixels" in options:
        theirs = {"size": {"shortest_edge": 1, "longest_edge": options["max_pixels"]}}
    inputs = oracle.processor(
        text=[oracle.text(PICTURE)], images=[[PICTURE]], return_tensors="pt", **theirs
    )
    monkeypatch.setattr(oracle, "inputs", lambda *_: inputs)
    family.vision = Vision.of(family.checkpoint, ImageSettings(processor=options))
    family.assert_matches(family.engine(), [PICTURE], max_tokens=1)
    configured = family.prompt(PICTURE)
    family.vision = plain.with_options(ProcessorOptions(**options))
    assert family.prompt(PICTURE) == configured and configured[0] != usual
    with pytest.raises(
        InvalidRequest, match=r"mm_processor_kwargs (has .* pixels|sets max_pixels)"
    ):
        plain.with_options(ProcessorOptions(max_pixels=2**26))


def test_a_tools_damaged_image_becomes_a_note_and_a_users_is_refused(tiny_vision_model):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}

    def history(*parts):
        calling = {"role": "assistant", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": "1", "content": list(parts)}
        return [turn(noise(2), "Look"), calling, result]

    with local_server(tiny_vision_model) as server:

        def chat(messages, **fields):
            body = {"messages": messages, "max_tokens": 3, "temperature": 0} | fields
            return server.http.post(
                "/v1/chat/completions", json=body | {"return_prompt_text": True}
            )

        note = {
            "type": "text",
            "text": "[The tool's image is left out: this model cannot read it.]",
        }
        good = image_part(PICTURE)
        damaged = history(image_part(CUT_SHORT), good, image_part(CUT_SHORT[:1500]))
        expected, reply = chat(history(note, good, note)).json(), chat(damaged).json()
        for field in ("choices", "prompt_text"):
            assert reply[field] == expected[field]
        assert reply["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]
        assert chat(damaged, stream=True).text.endswith("data: [DONE]\n\n")
        refused = chat([*damaged, {"role": "assistant", "content": "So"}, turn(CUT_SHORT[:999])])
        assert refused.status_code == 400 and "cannot be decoded" in refused.text


def test_a_requests_options_and_a_tools_thin_image_over_http_and_offline(tmp_path):
    family, options = ServedFamily("qwen3_vl", tmp_path), {"max_pixels": 1024}
    family.vision = family.vision.with_options(ProcessorOptions(**options))
    expected, _ = family.prompt(PICTURE)
    script = Scripted()
    script.vocabulary = 1000
    with ApiServer(generating_model(family.model, script)) as server:
        body = {"messages": [turn(PICTURE)], "mm_processor_kwargs": options}
        server.http.post("/v1/chat/completions", json=body).raise_for_status()
        assert script.last.prompt == expected
        thin = [turn("Look"), turn(noise(size=(300, 1)), role="tool")]
        server.http.post("/v1/chat/completions", json={"messages": thin}).raise_for_status()
        assert "left out" in family.oracle.tokenizer.decode(script.last.prompt)
    with LLM(family.model, kv_cache_gb=0.01) as llm:
        params = SamplingParams(max_tokens=1)
        [output] = llm.chat([turn(PICTURE)], params, mm_processor_kwargs=options)
        assert output.prompt_token_ids == expected
