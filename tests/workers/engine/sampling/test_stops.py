import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from prefixserve.workers.common.protocol.requests import Stops
from prefixserve.workers.engine.sampling.stops import StopChecker, StopIndex
from support.checkpoints import VOCABULARY, tiny_tokenizer

PIECES = ["a", "b", "ab", "ba", "aab", "c", " ca"]
BYTES = tiny_tokenizer().backend_tokenizer


def join(tokens):
    return "".join(PIECES[token] for token in tokens)


def stream(tokens, decode=join, prompt=(), max_tokens=99, **stops):
    answer, pieces = StopChecker(Stops(max_tokens, **stops), decode, prompt), []
    for token in tokens:
        pieces.append(answer.add(token))
        if answer.finish_reason:
            break
    return pieces, answer.finish_reason


def test_no_part_of_a_stop_that_starts_inside_a_token_is_streamed():
    assert stream([6, 1, 5, 0], strings=("abc",)) == ([" c", "", ""], "stop")


def test_text_held_for_a_stop_that_never_comes_is_delivered():
    assert stream([6, 1], strings=("abc",), max_tokens=2) == ([" c", "ab"], "length")
    assert stream([6, 1, 4], strings=("abc",), token_ids={4}) == ([" c", "", "ab"], "stop")


def test_token_zero_is_real_in_a_stop_sequence():
    assert stream([0, 0, 0, 1, 5], token_sequences=((0, 0, 1),)) == (["", "", "a", ""], "stop")


def test_stops_are_ignored_until_min_tokens():
    assert stream([5, 5, 5, 5], strings=("c",), min_tokens=2) == (["c", "c", ""], "stop")


@given(
    st.lists(st.integers(0, len(PIECES) - 1), min_size=1, max_size=12),
    st.lists(st.text("abc ", min_size=1, max_size=4), max_size=3),
    st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=3).map(tuple), max_size=2),
)
def test_streamed_text_is_the_whole_text_up_to_its_first_stop(tokens, strings, runs):
    for end in range(1, len(tokens) + 1):
        text = join(tokens[:end])
        cuts = [text.find(stop) for stop in strings if stop in text]
        cuts += [
            len(join(tokens[: end - len(r)])) for r in runs if tuple(tokens[:end][-len(r) :]) == r
        ]
        if cuts:
            break
    pieces, reason = stream(tokens, max_tokens=len(tokens), strings=strings, token_sequences=runs)
    assert ("".join(pieces), len(pieces)) == (text[: min(cuts, default=None)], end)
    assert reason == ("stop" if cuts else "length")


@pytest.mark.parametrize("limit", range(1, 12))
def test_a_character_is_streamed_whole_unless_the_limit_cuts_it(limit):
    tokens = BYTES.encode("é😀x日本").ids
    pieces, _ = stream(tokens, BYTES.decode, max_tokens=limit)
    assert "".join(pieces) == "é😀x日本".encode()[:limit].decode(errors="replace")
    assert "\ufffd" not in "".join(pieces[:-1])


@given(st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=40))
def test_any_bytes_stream_as_they_decode(tokens):
    pieces, _ = stream(tokens, BYTES.decode, prompt=[40, 200], max_tokens=len(tokens))
    assert "".join(pieces) == BYTES.decode(tokens)


def test_sentencepiece_keeps_its_spaces_and_fallback_bytes():
    pieces = ["▁Hello", "▁world", "<0xC3>", "<0xA9>", "<s>"]
    tokenizer = Tokenizer(models.WordLevel({piece: at for at, piece in enumerate(pieces)}, "<s>"))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    streamed, _ = stream([1, 2, 3, 2, 3, 4, 1], tokenizer.decode, prompt=[0])
    assert streamed == [" world", "", "é", "", "é", "", " world"]


@given(st.lists(st.text("ab", min_size=1, max_size=5), max_size=9), st.text("ab", max_size=9))
def test_the_index_of_stops_agrees_with_a_scan(stops, text):
    index, ends = StopIndex(stops), range(len(text) + 1)
    assert index.ends_in(text, min(2, len(text))) == any(
        text[:end].endswith(tuple(stops)) for end in ends[-2:]
    )
    begun = (at for at in ends if any(s.startswith(text[at:]) and s != text[at:] for s in stops))
    assert index.opening(text) == next(begun, len(text))
