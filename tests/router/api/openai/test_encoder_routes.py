"""The routes through the official client, on real workers without Ray."""

import base64
import struct

import numpy as np
import openai
import pytest
from transformers import AutoTokenizer

from prefixserve.router.api.openai.pooling.embeddings import Embeddings
from prefixserve.router.api.openai.pooling.rerank import Ranking
from prefixserve.router.api.openai.pooling.score import Scores
from prefixserve.router.frontend.encoders import Embedder, Reranker
from prefixserve.workers.common.protocol.encoding import RerankRequest
from support.api_server import ApiServer
from support.decoder_encoders import QWEN_QUERY, save_qwen3_embedding, save_qwen3_reranker
from support.encoders import encode, save_tiny_encoder, start_worker

TEXTS = ["one", "a much longer text", "two"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return start_worker(save_tiny_encoder(tmp_path_factory.mktemp("reranker"), reranks=True))


@pytest.fixture(scope="module")
def server(folder, reranker):
    embedder = start_worker(folder, max_length=8, streams_per_batch=2)
    models = Embedder("embedder", embedder.encode), Reranker("reranker", reranker.encode)
    with ApiServer(*models, limits={"inputs": 4}) as server:
        yield server


def embed(server, given, **options):
    return server.client.embeddings.create(model="embedder", input=given, **options)


def vectors(server, given, **options):
    return [item.embedding for item in embed(server, given, **options).data]


def rerank(server, **fields):
    return server.http.post("/v1/rerank", json={"query": "q", "documents": TEXTS} | fields)


def test_the_sdks_default_base64_is_little_endian_float32_equal_to_the_float_form(server):
    floats = vectors(server, TEXTS, encoding_format="float")
    assert vectors(server, TEXTS) == floats
    encoded = vectors(server, TEXTS, encoding_format="base64")
    assert [list(struct.unpack("<64f", base64.b64decode(each))) for each in encoded] == floats


def test_a_request_chooses_a_prompt_or_gives_an_instruction(tmp_path, reranker):
    embedder = start_worker(save_qwen3_embedding(tmp_path / "embedder"))
    judge = start_worker(save_qwen3_reranker(tmp_path / "judge"))
    rerankers = Reranker("judge", judge.encode), Reranker("bert", reranker.encode)
    with ApiServer(Embedder("embedder", embedder.encode), *rerankers) as server:
        query = {"prompt_name": "query"}
        assert vectors(server, "one", extra_body=query) == vectors(server, QWEN_QUERY + "one")
        with pytest.raises(openai.BadRequestError, match="prompt_name needs texts"):
            embed(server, [7, 0], extra_body=query)
        results = rerank(server, instruction="Count").json()["results"]
        expected = encode(judge, RerankRequest("q", TEXTS, instruction="Count")).rows[:, 0]
        assert [each["relevance_score"] for each in results] == sorted(expected, reverse=True)
        refused = rerank(server, model="bert", instruction="Count")
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "instruction")


def test_all_four_forms_of_input_agree_and_usage_counts_the_tokens_fed(server, folder):
    ids = AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    reply = embed(server, TEXTS)
    expected = [item.embedding for item in reply.data]
    assert [item.index for item in reply.data] == [0, 1, 2]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    assert vectors(server, ids) == expected
    assert vectors(server, TEXTS[1]) == vectors(server, ids[1]) == expected[1:2]


def test_dimensions_keeps_the_leading_ones(server):
    full = np.array(vectors(server, TEXTS))
    for form in ({}, {"encoding_format": "float"}):
        assert np.array_equal(vectors(server, TEXTS, dimensions=5, **form), full[:, :5])


def test_an_input_over_the_packing_budget_works_and_one_over_the_models_limit_is_named(server):
    assert embed(server, "a" * 40).usage.prompt_tokens == 42
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] has 72 tokens, .* at most 66"):
        embed(server, ["a", "a" * 70])
    cut = embed(server, "a" * 70, extra_body={"truncate_prompt_tokens": 10})
    assert cut.usage.prompt_tokens == 10
    assert [cut.data[0].embedding] == vectors(server, "a" * 8)


def test_rerank_lists_the_best_first(server, reranker):
    expected = encode(reranker, RerankRequest("q", TEXTS))
    scores = expected.rows[:, 0].tolist()
    ranked = [
        {"index": index, "relevance_score": scores[index], "document": {"text": TEXTS[index]}}
        for index in np.argsort(scores)[::-1]
    ]
    reply = rerank(server, model="reranker").json()
    assert reply["results"] == ranked
    assert reply["usage"]["total_tokens"] == expected.tokens
    assert rerank(server, top_n=2).json()["results"] == ranked[:2]
    assert (
        rerank(server, top_n=9, documents=[{"text": t} for t in TEXTS]).json()["results"] == ranked
    )
    [bare] = rerank(server, top_n=1, return_documents=False).json()["results"]
    assert set(bare) == {"index", "relevance_score"}


def test_replies_have_the_documented_shapes_and_a_model_of_the_routes_kind_is_the_default(server):
    reply = server.http.post("/v1/embeddings", json={"input": "a"})
    assert Embeddings.model_validate_json(reply.content).model == "embedder"
    assert Ranking.model_validate_json(rerank(server).content).model == "reranker"


@pytest.mark.parametrize(
    ("route", "fields", "status", "param"),
    [
        ("embeddings", {"input": []}, 400, "input"),
        ("embeddings", {"input": ""}, 400, "input"),
        ("embeddings", {"input": [[]]}, 400, "input"),
        ("embeddings", {"input": ["a"] * 5}, 400, "input"),
        ("embeddings", {"input": ["a", 1]}, 400, "input["),
        ("embeddings", {"input": [True]}, 400, "input[0]"),
        ("embeddings", {"input": [2**40]}, 400, "input"),
        ("embeddings", {"dimensions": 0}, 400, "dimensions"),
        ("embeddings", {"encoding_format": "int8"}, 400, "encoding_format"),
        ("embeddings", {"truncate_prompt_tokens": 0}, 400, "truncate_prompt_tokens"),
        ("embeddings", {"model": "reranker"}, 400, "model"),
        ("embeddings", {"model": "absent"}, 404, "model"),
        ("rerank", {"model": "embedder"}, 400, "model"),
        ("rerank", {"query": ""}, 400, "query"),
        ("rerank", {"documents": []}, 400, "documents"),
        ("rerank", {"documents": ["a" * 70]}, 400, "documents"),
        ("rerank", {"top_n": -1}, 400, "top_n"),
    ],
)
def test_a_bad_request_names_its_field(server, route, fields, status, param):
    good = {"input": "a"} if route == "embeddings" else {"query": "q", "documents": ["a"]}
    reply = server.http.post(f"/v1/{route}", json=good | fields)
    assert reply.status_code == status
    assert reply.json()["error"]["param"].startswith(param)


@pytest.mark.parametrize("path", ["/rerank", "/v2/rerank"])
def test_reranking_has_vllms_other_paths(server, path):
    reply = server.http.post(path, json={"query": "q", "documents": TEXTS}).json()
    assert reply["results"] == rerank(server).json()["results"]


def test_an_encoder_tokenizes_any_length_to_ids_that_it_takes_back(server, folder):
    def tokenize(text, **fields):
        return server.http.post("/tokenize", json={"prompt": text, **fields}).json()

    tokenizer, long = AutoTokenizer.from_pretrained(folder), "a " * 500
    assert tokenize(long, model="embedder")["tokens"] == tokenizer.encode(long)
    bare = tokenize("one", add_special_tokens=False, return_token_strs=True)
    assert bare["token_strs"] == tokenizer.tokenize("one")
    assert vectors(server, tokenize("one")["tokens"]) == vectors(server, "one")
    error = server.http.post("/v1/embeddings", json={"input": long}).json()["error"]
    assert error["code"] == "context_length_exceeded"


def test_an_encoder_can_be_set_to_truncate_by_default(server, folder):
    with ApiServer(Embedder("embedder", start_worker(folder, truncate=True).encode)) as cutting:
        cut = vectors(cutting, "a " * 500)
    assert cut == [
        embed(server, "a " * 500, extra_body={"truncate_prompt_tokens": -1}).data[0].embedding
    ]


@pytest.mark.parametrize("names", [("text_1", "text_2"), ("queries", "documents")])
def test_score_gives_the_rerankers_scores_in_the_order_of_the_pairs(server, names):
    def ranked(query):
        results = rerank(server, query=query).json()["results"]
        return [each["relevance_score"] for each in sorted(results, key=lambda r: r["index"])]

    def scores(route, queries):
        body = server.http.post(route, json=dict(zip(names, (queries, TEXTS), strict=True))).json()
        assert Scores.model_validate(body).model == "reranker"
        return [each["score"] for each in body["data"]]

    assert scores("/score", "q") == ranked("q")
    assert scores("/v1/score", ["a", "b", "a"]) == [ranked(q)[at] for at, q in enumerate("aba")]


def test_an_embedding_model_scores_by_cosine(server):
    query, *documents = np.array(vectors(server, ["q", *TEXTS], encoding_format="float"))
    expected = [query @ d / np.linalg.norm(query) / np.linalg.norm(d) for d in documents]
    body = {"model": "embedder", "text_1": "q", "text_2": TEXTS}
    data = server.http.post("/score", json=body).json()["data"]
    assert [each["score"] for each in data] == pytest.approx(expected, abs=1e-6)
    uneven = server.http.post("/score", json=body | {"text_1": ["a", "b"]})
    assert uneven.status_code == 400 and "2 queries for 3 documents" in uneven.text
