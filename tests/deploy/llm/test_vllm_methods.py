"""Calls that vLLM's users make of `LLM`, beyond plain generation."""

import pytest

from prefixserve import SamplingParams

PROMPT = "the cat sat on the mat, and then the dog sat on the cat, and that is all there is"
CHAT = [{"role": "user", "content": PROMPT}]
GREEDY = SamplingParams(temperature=0, max_tokens=6)


def test_an_answer_that_does_not_fit_ends_with_the_context(make_llm):
    llm = make_llm(max_model_len=32)
    params = SamplingParams(max_tokens=20, min_tokens=20, ignore_eos=True)
    outputs = llm.generate([[5] * 4, [5] * 29], params)
    answers = [output.outputs[0] for output in outputs]
    assert [(len(a.token_ids), a.finish_reason) for a in answers] == [(20, "length"), (3, "length")]
    with pytest.raises(ValueError, match="32"):
        llm.generate([5] * 32, params)


def test_a_seed_of_minus_one_is_no_seed(llm):
    params = SamplingParams(seed=-1, temperature=100, max_tokens=12, ignore_eos=True)
    assert (
        len({tuple(each.outputs[0].token_ids) for each in llm.generate([PROMPT] * 3, params)}) == 3
    )


def test_chat_continues_a_message_and_takes_a_template_for_one_call(llm):
    [usual] = llm.chat(CHAT, GREEDY)
    started = [*CHAT, {"role": "assistant", "content": "the"}]
    [continued] = llm.chat(started, GREEDY, continue_final_message=True)
    assert continued.prompt == usual.prompt + "the"
    [bare] = llm.chat(CHAT, GREEDY, chat_template="{{ messages[0].content }}!")
    assert bare.prompt == PROMPT + "!"
    assert llm.chat(CHAT, GREEDY)[0].prompt == usual.prompt
    with pytest.raises(TypeError, match="chat_templat'"):
        llm.chat(CHAT, chat_templat="")


def test_tokenization_kwargs_cut_either_side(llm):
    ids = list(range(10, 20))
    for side, kept in (("left", ids[-3:]), ("right", ids[:3])):
        keywords = {"truncate_prompt_tokens": 3, "truncation_side": side}
        assert llm.generate(ids, GREEDY, tokenization_kwargs=keywords)[0].prompt_token_ids == kept
    with pytest.raises(ValueError, match="padding"):
        llm.generate(ids, tokenization_kwargs={"padding": True})


def test_enqueued_prompts_get_the_answers_of_direct_calls(llm):
    ids = llm.enqueue([PROMPT, "a"], GREEDY) + llm.enqueue_chat(CHAT, GREEDY)
    direct = llm.generate([PROMPT, "a"], GREEDY) + llm.chat(CHAT, GREEDY)
    queued = llm.wait_for_completion()
    assert [each.request_id for each in queued] == ids
    assert [(e.prompt, e.outputs) for e in queued] == [(e.prompt, e.outputs) for e in direct]
    assert llm.wait_for_completion() == []


def test_a_reset_empties_the_cache(llm):
    def cached():
        return llm.generate(list(range(10, 60)), GREEDY)[0].num_cached_tokens

    cached()
    assert cached() == 48
    assert llm.reset_prefix_cache()
    assert cached() == 0


def test_the_default_parameters_are_the_configs(make_llm):
    llm = make_llm(override_generation_config={"top_p": 0.5, "max_new_tokens": 7})
    params = llm.get_default_sampling_params()
    assert (params.top_p, params.max_tokens, llm.get_world_size()) == (0.5, 7, 1)


def test_what_is_absent_says_why(llm):
    with pytest.raises(AttributeError, match="no apply_model: the model is not"):
        llm.apply_model(print)
    with pytest.raises(ValueError, match="extra_args is not supported: plugins"):
        SamplingParams(extra_args={"a": 1})
    assert llm.generate(PROMPT, SamplingParams(extra_args={}, flat_logprobs=True))


def test_listed_logprobs_and_repetition_detection(make_llm):
    llm = make_llm(max_logprobs=-1)
    everything = SamplingParams(temperature=0, max_tokens=1, logprobs=-1)
    listed = SamplingParams(temperature=0, max_tokens=1, logprob_token_ids=[30, 7])
    whole, part = (each.outputs[0] for each in llm.generate([PROMPT] * 2, [everything, listed]))
    assert part.logprobs[0].keys() == {part.token_ids[0], 30, 7}
    for token, entry in part.logprobs[0].items():
        assert entry.logprob == pytest.approx(whole.logprobs[0][token].logprob, abs=1e-5)
    detection = {"max_pattern_size": 1, "min_count": 3}
    stuck = SamplingParams(allowed_token_ids=[30], repetition_detection=detection)
    [answer] = llm.generate(PROMPT, stuck)[0].outputs
    assert (answer.token_ids, answer.stop_reason) == ([30] * 3, "repetition_detected")
