import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from prefixserve.workers.engine.sampling.detokenizer import Detokenizer
from support.checkpoints import tiny_tokenizer

BROKEN = "\N{REPLACEMENT CHARACTER}"
WORDS = ["▁Hello", "▁world", "▁", "▁▁", "ing", "."]
PIECES = ["<s>", *WORDS, *(f"<0x{byte:02X}>" for byte in range(256))]


def llama2():
    tokenizer = Tokenizer(models.WordLevel({piece: at for at, piece in enumerate(PIECES)}, "<s>"))
    tokenizer.add_special_tokens(["<s>"])
    spaces, first_space = decoders.Replace("▁", " "), decoders.Strip(" ", 1)
    steps = [spaces, decoders.ByteFallback(), decoders.Fuse(), first_space]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def fallback_tokens(unit):
    if unit in PIECES:
        return [PIECES.index(unit)]
    return [PIECES.index(f"<0x{byte:02X}>") for byte in unit.encode()]


def byte_level_tokens(unit):
    return BYTE_LEVEL.encode(unit.replace("▁", " ").replace("<s>", "<|im_end|>")).ids


LLAMA2, BYTE_LEVEL = llama2(), tiny_tokenizer().backend_tokenizer
TOKENIZERS = pytest.mark.parametrize(
    ("decode", "encode"),
    [(LLAMA2.decode, fallback_tokens), (BYTE_LEVEL.decode, byte_level_tokens)],
    ids=["byte-fallback", "byte-level"],
)
UNITS = st.lists(
    st.sampled_from([[unit] for unit in (*WORDS, "<s>", *"\né日😀")] + [["<s>"] * 5, ["<s>"] * 70]),
    max_size=8,
).map(lambda runs: [unit for run in runs for unit in run])


def streamed(decode, prompt, answer):
    text = Detokenizer(decode, prompt)
    return "".join(map(text.add, answer)) + text.flush()


@pytest.mark.parametrize(
    "ending",
    [["<s>"] * 4, ["<s>"] * 500, ["日", "本"], ["<0xE6>"], ["日", "<0xE6>", "<0x97>"]],
    ids=["specials", "many-specials", "whole-characters", "cut", "cut-after-bytes"],
)
def test_the_first_word_keeps_its_space_however_the_prompt_ends(ending):
    prompt = [token for unit in ["▁Hello", *ending] for token in fallback_tokens(unit)]
    assert streamed(LLAMA2.decode, prompt, fallback_tokens("▁world")) == " world"


@TOKENIZERS
@settings(max_examples=300)
@given(units=UNITS, data=st.data())
def test_wherever_a_text_is_cut_the_answer_is_the_rest_of_it(decode, encode, units, data):
    tokens = [token for unit in units for token in encode(unit)]
    cut = data.draw(st.integers(0, len(tokens)))
    prefixes = (decode(tokens[:end]) for end in range(cut, -1, -1))
    of_prompt = next(text for text in prefixes if BROKEN not in text)
    assert of_prompt + streamed(decode, tokens[:cut], tokens[cut:]) == decode(tokens)


@TOKENIZERS
@given(before=UNITS, kept=st.integers(1, 3), after=UNITS)
def test_a_character_that_the_answer_leaves_broken_stays_the_prompts(
    decode, encode, before, kept, after
):
    prompt = [token for unit in before for token in encode(unit)] + encode("😀")[:kept]
    answer = [token for unit in ["▁world", *after] for token in encode(unit)]
    assert decode(prompt) + streamed(decode, prompt, answer) == decode(prompt + answer)


@pytest.mark.parametrize("length", [1, 64, 65, 66, 130])
def test_a_word_after_a_run_of_invalid_bytes_keeps_its_space(length):
    answer = fallback_tokens("<0xFF>") * length + fallback_tokens("▁world")
    assert streamed(LLAMA2.decode, fallback_tokens("▁Hello"), answer) == BROKEN * length + " world"
