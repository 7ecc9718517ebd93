"""The recorded outputs of canitoolcall, whole and a character at a time."""

from canitoolcall.fixtures import load_fixtures
from canitoolcall.pytest_plugin import assert_conforms, family_for
from canitoolcall.results import ParsedToolCall, ParseResult

from support.formats import dialect_of, parser_for, read

FORMATS = {  # by a part of the model's name; the first that fits
    "gpt-oss": "harmony",
    "gemma-4": "gemma4",
    "Kimi-K3": "kimi_k3",
    "Kimi-K2": "kimi_k2",
    "DeepSeek-V4.1": "deepseek_v41",
    "DeepSeek-V4": "deepseek_v4",
    "DeepSeek-V3.2": "deepseek_v32",
    "DeepSeek-V3.1": "deepseek_v31",
    "DeepSeek-V3": "deepseek_v3",
    "GLM-4.5": "glm45",
    "GLM": "glm47",
    "Qwen3-Coder": "qwen3_coder",
    "Qwen3.": "qwen3_coder",
    "Qwen3": "hermes",
    "Mistral-7B": "mistral_nemo",
    "Mistral-Small-3.2": "mistral_with_ids",
    "mistralai": "mistral",
    "Llama-4": "llama4",
    "Llama-3": "llama3",
}
CUT_SHORT = [  # these formats stream their arguments, so a call is out before the limit cuts it
    "llama/l3-truncated-inside-parameters",
    "qwen3-hermes/bug-sglang-30480-truncated-mid-arguments",
    "qwen3-hermes/truncated-mid-arguments-no-thinking",
    "qwen3-hermes/truncated-mid-arguments-thinking",
    "qwen3-hermes/truncated-second-parallel-call",
    "qwen3-hermes/vllm-invalid-json-missing-brace",
]
# Its reasoning spells out <|end|>, which only the model's own tokenizer could tell from the token.
DIFFERENT = ["gpt-oss/harmony-marker-in-reasoning", *CUT_SHORT]


def parsed(fixture, cut):
    model = fixture.models[0]
    name = next(name for part, name in FORMATS.items() if part in model)
    closer = "</think>" if "Magistral-Small-2506" in model else None
    reference = next(each for each in family_for(fixture).reference_models if each.repo == model)
    prompt = fixture.generation_prompt or reference.default_generation_prompt
    thinking = dialect_of(name, closer=closer).thinking(prompt, None)
    functions = [tool["function"] for tool in fixture.tools]
    parser = parser_for(name, functions, thinking, closer=closer)
    return read(
        parser, cut(fixture.raw_output), "length" if "truncated" in fixture.tags else "stop"
    )


def test_recorded_outputs_are_read_as_their_authors_expect():
    fixtures, failures = load_fixtures(), {}
    for fixture in fixtures:
        whole = parsed(fixture, lambda text: [text])
        assert parsed(fixture, list) == whole, fixture.id
        calls = tuple(ParsedToolCall(*call) for call in whole.calls)
        result = ParseResult(whole.content or None, whole.reasoning or None, calls)
        try:
            assert_conforms(fixture, result, soft=True)
        except AssertionError as error:
            failures[fixture.id] = str(error)
    assert len(fixtures) == 469
    assert sorted(failures) == DIFFERENT, [
        why for id, why in failures.items() if id not in DIFFERENT
    ]
