"""SmolLM2-135M-Instruct against transformers in float32."""

import pytest
import torch
import transformers

from prefixserve.workers.common.protocol.requests import Beams
from support.engines import REAL_MODEL, answer, make_engine, make_request, run

TOPICS = ["tides", "the Roman army", "a binary search", "bread", "why cats purr"]
ASKS = [
    "Explain {} to a child.",
    "Write a short poem about {}.",
    "List five facts about {}, as JSON.",
    "Traduis en français, puis résume : I would like to know more about {}.",
]
EOS = 2


@pytest.fixture(scope="module")
def engine():
    return make_engine(REAL_MODEL, kv_cache_gb=0.25, cpu_products="float32")


@pytest.fixture(scope="module")
def oracle():
    return transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def chat():
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    return lambda text: tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, return_dict=False
    )


def test_greedy_tokens_equal_transformers_wherever_its_choice_is_clear(engine, oracle, chat):
    """One pass over our tokens gives the oracle's choice at each, also after a near tie."""
    prompts = [chat(ask.format(topic)) for ask in ASKS for topic in TOPICS]
    outputs = run(engine, *(make_request(prompt, 64) for prompt in prompts))
    compared = 0
    for prompt, output in zip(prompts, outputs, strict=True):
        ours = output.deltas[0].token_ids
        with torch.no_grad():
            best = oracle(torch.tensor([prompt + ours[:-1]]), logits_to_keep=64).logits[0].topk(2)
        clear = best.values[:, 0] - best.values[:, 1] > 0.05
        assert torch.tensor(ours)[clear].tolist() == best.indices[clear, 0].tolist()
        compared += int(clear.sum())
    assert compared > 0.9 * 20 * 64


def test_the_default_is_closer_to_float32_than_transformers_in_bfloat16(oracle, chat):
    prompt = chat(ASKS[0].format(TOPICS[0]))
    ours = answer(make_engine(REAL_MODEL), prompt, 48, temperature=1.0, seed=1, logprobs=0)
    tokens = torch.tensor([prompt + ours.token_ids])

    def logprobs(model):
        with torch.no_grad():
            logits = model(tokens[:, :-1], logits_to_keep=48).logits.float()
        return logits.log_softmax(-1).gather(-1, tokens[:, -48:, None]).flatten()

    rounded = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.bfloat16)
    exact = logprobs(oracle)
    our_error = (torch.tensor([each.logprob for each in ours.logprobs]) - exact).abs().mean()
    assert our_error < (logprobs(rounded) - exact).abs().mean()


@pytest.mark.parametrize(
    ("width", "length_penalty", "early_stopping"),
    [(1, 1.0, False), (4, 1.0, False), (4, 2.0, "never"), (8, 0.5, True), (8, 1.0, False)],
)
def test_beams_equal_transformers(engine, oracle, chat, width, length_penalty, early_stopping):
    prompt = chat("What is the capital of France?")
    beams = Beams(width, length_penalty, early_stopping)
    [ours] = run(engine, make_request(prompt, 16, n=width, beams=beams, token_ids={EOS}))
    theirs = oracle.generate(
        torch.tensor([prompt]),
        max_new_tokens=16,
        do_sample=False,
        num_beams=width,
        num_return_sequences=width,
        length_penalty=length_penalty,
        early_stopping=early_stopping,
        output_scores=True,
        return_dict_in_generate=True,
    )
    expected = [row[len(prompt) :] for row in theirs.sequences.tolist()]
    expected = [row[: row.index(EOS) + 1] if EOS in row else row for row in expected]
    assert [delta.token_ids for delta in ours.deltas] == expected
    assert length_penalty > 1 or any(delta.finish_reason == "stop" for delta in ours.deltas)
    if width > 1:
        scores = [delta.score for delta in ours.deltas]
        assert scores == pytest.approx(theirs.sequences_scores.tolist(), abs=0.01)
