"""/classify and /pooling, and the methods of `LLM` that give the same numbers."""

from base64 import b64decode

import numpy as np
import pytest
import transformers

from prefixserve import LLM, PoolingParams
from prefixserve.router.api.openai.pooling.classify import Classifications
from prefixserve.router.api.openai.pooling.pool import PooledList
from prefixserve.router.frontend.encoders import Classifier, Embedder, Reranker, TokenClassifier
from support.api_server import ApiServer
from support.encoders import save_tiny_encoder, start_worker

TEXTS = ["Bees make honey", "late"]
LABELS = {0: "bad", 1: "fair", 2: "good"}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    heads = {"texts": "ForSequenceClassification", "tokens": "ForTokenClassification", "embed": ""}
    return {
        name: save_tiny_encoder(
            tmp_path_factory.mktemp(name), head=head, num_labels=3, id2label=LABELS
        )
        for name, head in heads.items()
    }


@pytest.fixture(scope="module")
def post(folders):
    kinds = {"texts": Classifier, "tokens": TokenClassifier, "embed": Embedder}
    models = [kind(name, start_worker(folders[name]).encode) for name, kind in kinds.items()]
    with ApiServer(*models) as server:
        yield lambda path, **fields: server.http.post(path, json=fields)


def test_classify_names_the_label_that_transformers_does(folders, post):
    reply = Classifications.model_validate_json(post("/classify", input=TEXTS).content)
    expected = transformers.pipeline("text-classification", folders["texts"], device="cpu")(TEXTS)
    assert [each.label for each in reply.data] == [each["label"] for each in expected]
    best = [max(each.probs) for each in reply.data]
    assert best == pytest.approx([each["score"] for each in expected], abs=1e-5)
    assert (reply.model, reply.data[1].num_classes, reply.usage.prompt_tokens) == ("texts", 3, 21)
    with LLM(folders["texts"], device="cpu") as llm:
        outputs = llm.classify(TEXTS, use_tqdm=False)
        assert [each.outputs.probs for each in outputs] == [each.probs for each in reply.data]


def test_pooling_gives_a_row_for_each_token(folders, post):
    fields = {"input": TEXTS, "task": "token_classify", "use_activation": False}
    reply = PooledList.model_validate_json(post("/pooling", **fields).content)
    assert [np.shape(each.data) for each in reply.data] == [(15, 3), (6, 3)]
    assert reply.labels == ["bad", "fair", "good"]
    packed = post("/pooling", **fields, encoding_format="base64").json()["data"][1]["data"]
    assert np.frombuffer(b64decode(packed), "<f4").reshape(6, 3).tolist() == reply.data[1].data
    with LLM(folders["tokens"], device="cpu") as llm:
        outputs = llm.encode(TEXTS, PoolingParams(use_activation=False), use_tqdm=False)
        assert [each.outputs.data.tolist() for each in outputs] == [e.data for e in reply.data]
        with pytest.raises(ValueError, match="use token_classify"):
            llm.embed(TEXTS)


def test_pooling_embeds_with_an_embedding_model(post):
    [pooled] = post("/pooling", model="embed", input="a").json()["data"]
    assert pooled["data"] == post("/v1/embeddings", input="a").json()["data"][0]["embedding"]


def test_score_passes_over_the_classifiers(post):
    assert post("/score", queries="a", documents="b").json()["model"] == "embed"


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/classify", {"model": "embed", "input": "a"}, "model"),
        ("/v1/embeddings", {"model": "texts", "input": "a"}, "model"),
        ("/classify", {}, "input"),
        ("/classify", {"input": []}, "input"),
        ("/classify", {"input": "a", "messages": HI}, "input"),
        ("/classify", {"input": " ", "add_special_tokens": False}, "input"),
        ("/classify", {"messages": HI}, "messages"),
        ("/pooling", {"model": "tokens", "input": "a", "task": "embed"}, "task"),
        ("/pooling", {"model": "tokens", "input": "a", "dimensions": 2}, "dimensions"),
    ],
)
def test_bad_input_is_refused_by_its_field(post, path, fields, param):
    reply = post(path, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_vllms_fields_choose_the_side_to_cut_and_the_bytes(post):
    def vector(**fields):
        return post("/v1/embeddings", **fields).json()["data"][0]["embedding"]

    expected = vector(input="c d")
    assert vector(input="a b c d", truncate_prompt_tokens=4, truncation_side="left") == expected
    assert vector(input="[CLS] c d [SEP]", add_special_tokens=False) == expected
    packed = vector(input="c d", encoding_format="base64", embed_dtype="float16", endianness="big")
    assert np.array_equal(np.frombuffer(b64decode(packed), ">f2"), np.float16(expected))


def test_a_reranker_cuts_each_text_when_asked(tmp_path):
    worker = start_worker(save_tiny_encoder(tmp_path, reranks=True))
    with ApiServer(Reranker("reranker", worker.encode)) as server:
        long = {"queries": "a b c", "documents": ["d e f", "g"]}
        cut = long | {"max_tokens_per_query": 1, "max_tokens_per_doc": 2}
        short = {"queries": "a", "documents": ["d e", "g"]}
        cut, short = (server.http.post("/score", json=body).json()["data"] for body in (cut, short))
    assert cut == short
