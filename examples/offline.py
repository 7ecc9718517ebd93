"""Several prompts in one batch, with no server."""

from prefixserve import LLM, SamplingParams

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    prompts = [f"The capital of {country} is" for country in ("France", "Japan", "Egypt")]
    for output in llm.generate(prompts, SamplingParams(temperature=0, max_tokens=4)):
        print(output.prompt + output.outputs[0].text)
