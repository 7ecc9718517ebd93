import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from prefixserve.workers.common.protocol.encoding import EmbedRequest, RerankRequest
from prefixserve.workers.common.protocol.errors import InvalidRequest
from support.encoders import POSITIONS, edit_json, save_tiny_encoder, start_worker

TEXTS = st.text("abc XY", min_size=1, max_size=20).filter(str.strip)


def load(folder, *arguments, **options):
    save_tiny_encoder(folder, *arguments, **options)
    return start_worker(folder, device="reference").model


@pytest.fixture(scope="module", params=["bert", "roberta", "xlm-roberta"])
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    embedder = load(folder, request.param)
    reranker = load(tmp_path_factory.mktemp("reranker"), request.param, reranks=True)
    return embedder, reranker, AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return load(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return load(tmp_path_factory.mktemp("reranker"), reranks=True)


@given(first=TEXTS, second=TEXTS | st.just(""), limit=st.integers(6, 30))
def test_texts_and_pairs_are_framed_and_cut_as_transformers_does(family, first, second, limit):
    embedder, reranker, tokenizer = family
    [single] = embedder.read(EmbedRequest([first], limit))
    assert single.token_ids == tokenizer(first, truncation=True, max_length=limit).input_ids

    [pair] = reranker.read(RerankRequest(first, [second], limit))
    expected = tokenizer([first], [second], truncation=True, max_length=limit)
    assert [pair.token_ids] == expected.input_ids
    types = [int(at >= pair.type_start) for at in range(len(pair.token_ids))]
    assert [types] == expected.get("token_type_ids", [[0] * len(types)])


def test_cut_ids_keep_their_closing_token(embedder):
    items = embedder.read(EmbedRequest([[2, 7, 8, 9, 3], [2, 3]], 3))
    assert [item.token_ids for item in items] == [[2, 7, 3], [2, 3]]


def test_minus_one_cuts_to_the_models_limit(embedder):
    [item] = embedder.read(EmbedRequest(["a " * 100], -1))
    assert len(item.token_ids) == POSITIONS


def test_a_tokenizer_file_cannot_switch_on_cutting_or_padding(tmp_path):
    save_tiny_encoder(tmp_path)
    cut = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(tmp_path / "tokenizer.json", truncation=cut)
    items = start_worker(tmp_path, device="reference").model.read(EmbedRequest(["a" * 9, "a"]))
    assert [len(item.token_ids) for item in items] == [11, 3]


@pytest.mark.parametrize(
    ("request_", "param", "message"),
    [
        (EmbedRequest(["a " * 64, "a " * 65]), "input", r"input\[1\] has 67 tokens, .* most 66"),
        (
            EmbedRequest([[2, *[5] * 64, 3], [2, *[5] * 65, 3]]),
            "input",
            r"input\[1\] has 67 tokens, .* most 66",
        ),
        (EmbedRequest(["a", ""]), "input", r"input\[1\] is empty"),
        (EmbedRequest([[5], []]), "input", r"input\[1\] is empty"),
        (EmbedRequest([[2, 3], [5, -1]]), "input", r"input\[1\] has the token id -1"),
        (EmbedRequest([[2, 3], [5, 6, 3]]), "input", r"input\[1\] does not begin .* LangChain"),
        (EmbedRequest([[2, 5, 6]]), "input", r"ids \[2\] and end with \[3\]"),
        (EmbedRequest([[109]]), "input", "token id 109, .* from 0 to 108"),
        (EmbedRequest(["a"], 2), "truncate_prompt_tokens", "is 2, .* accepts 3 to 66"),
        (EmbedRequest(["a"], 67), "truncate_prompt_tokens", "is 67, .* accepts 3 to 66"),
        (EmbedRequest(["a"], dimensions=65), "dimensions", "is 65, .* 1 to 64"),
        (EmbedRequest(["a", "a" * 3 * 2**20], -1), "input", r"input\[1\] has 3145728 characters"),
    ],
)
def test_an_embedder_names_what_it_refuses(embedder, request_, param, message):
    with pytest.raises(InvalidRequest, match=message) as refusal:
        embedder.read(request_)
    assert refusal.value.param == param


def test_a_reranker_names_what_it_refuses(reranker):
    with pytest.raises(InvalidRequest, match=r"documents\[1\] and the query have 67 .* most 66"):
        reranker.read(RerankRequest("a" * 4, ["b" * 59, "b" * 60]))
    with pytest.raises(InvalidRequest, match="query has 3145728 characters"):
        reranker.read(RerankRequest("a" * 3 * 2**20, ["b"], -1))
