import pytest

from prefixserve import SamplingParams, StructuredOutputsParams


def test_a_keyword_that_no_grammar_enforces_is_checked_on_the_answer(llm):
    def generate(*items):
        pair = {"type": "array", "prefixItems": [{"const": each} for each in items], "items": False}
        wanted = StructuredOutputsParams(json=pair | {"minItems": 2, "uniqueItems": True})
        return llm.generate("a", SamplingParams(seed=0, max_tokens=200, structured_outputs=wanted))

    assert "".join(generate(1, 2)[0].outputs[0].text.split()) == "[1,2]"
    with pytest.raises(ValueError, match="keyword uniqueItems"):
        generate(1, 1)
