from array import array

from hypothesis import given
from hypothesis import strategies as st

from prefixserve.workers.engine.drafting.corpus import Corpus
from prefixserve.workers.engine.drafting.lookup import OutputHistory


@given(st.lists(st.integers(0, 9), max_size=90), st.lists(st.integers(0, 9), min_size=1), st.data())
def test_a_corpus_finds_the_longest_indexed_ending_however_it_was_built(text, context, data):
    cut = data.draw(st.integers(0, len(text)))
    grown, context = Corpus(text[:cut]), array("i", context)
    grown.extend(array("i", text[cut:]))
    found = grown.matches(context)
    assert found == Corpus(text).matches(context)

    def shared(end):
        most = min(end, len(context), 32)
        return next((n for n in range(most) if text[end - 1 - n] != context[-1 - n]), most)

    assert all(length == shared(position - grown.first) for position, length in found.items())
    assert bool(found) == (context[-1] in text[:-1])


def test_history_stays_within_its_memory():
    history = OutputHistory(200_000)
    for tenant in range(50):
        history.add(bytes([tenant]), array("i", range(500)))
    assert 0 < sum(corpus.nbytes for corpus in history.corpora.values()) <= 200_000
    assert bytes([49]) in history.corpora
