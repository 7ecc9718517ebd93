"""The features that are timed beside vLLM. Its environment imports this file too."""

import time

NEW_TOKENS, WIDTH, ADAPTERS = 32, 4, 4
_TEXT = {"type": "string", "minLength": 20, "maxLength": 60}
# No object of this schema ends within NEW_TOKENS, so both sides write the same number of tokens.
_FIELDS = dict.fromkeys(("topic", "summary", "audience", "tone", "answer", "reason"), _TEXT)
SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}

# What each feature adds to a greedy completion.
FEATURES = {
    "plain": {},
    "schemas": {"structured_outputs": {"json": SCHEMA}, "ignore_eos": False},
    "logprobs": {"logprobs": 20},
    "prompt logprobs": {"prompt_logprobs": 5, "max_tokens": 1},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    "n": {"n": WIDTH, "temperature": 1.0},
    "beams": {"n": WIDTH, "use_beam_search": True},
    "adapters": {},
    "reranking": {},
}


def fields_of(feature):
    return {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True} | FEATURES[feature]


def offline_rate(llm, names, feature, texts, adapters):
    """Return the texts a second of one call. `names` has the library's classes of parameters."""
    fields, options = fields_of(feature), {"use_tqdm": False}
    if constraint := fields.get("structured_outputs"):
        fields["structured_outputs"] = names.StructuredOutputsParams(**constraint)
    if feature == "adapters":
        requests = [names.LoRARequest(f"a{at}", at + 1, path) for at, path in enumerate(adapters)]
        options["lora_request"] = [requests[at % len(requests)] for at in range(len(texts))]
    start = time.perf_counter()
    if feature == "reranking":
        llm.score(texts[0][:60], texts, **options)
    elif feature == "beams":
        beams = names.BeamSearchParams(beam_width=WIDTH, max_tokens=NEW_TOKENS, ignore_eos=True)
        llm.beam_search([{"prompt": text} for text in texts], beams, **options)
    else:
        llm.generate(texts, names.SamplingParams(**fields), **options)
    return len(texts) / (time.perf_counter() - start)
