"""Language models that embed or rerank, against sentence-transformers and transformers."""

import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefixserve import LLM
from prefixserve.workers.common.protocol.encoding import EmbedRequest, RerankRequest
from prefixserve.workers.common.protocol.errors import InvalidRequest, TooLong
from prefixserve.workers.embedding.model import EncoderModel
from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from support.backends import CUDA, backend
from support.decoder_encoders import (
    save_embedding_gemma,
    save_qwen3_embedding,
    save_qwen3_reranker,
)
from support.encoders import edit_json, encode, start_worker
from support.quantised_checkpoints import save_quantised

TEXTS = ["Bees make honey.", "a", "A forager dances to tell the hive 🐝 where to fly. " * 3]
QUERY = "Who makes honey?"
# From Qwen3-Reranker's model card.
PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
TASK = "Given a web search query, retrieve relevant passages that answer the query"


@pytest.fixture(scope="module", params=[save_qwen3_embedding, save_embedding_gemma])
def embedder(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return save_qwen3_reranker(tmp_path_factory.mktemp("reranker"))


def as_the_model_card(folder, documents, task=TASK, most=512):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    prefix, suffix = tokenizer.encode(PREFIX), tokenizer.encode(SUFFIX)
    answers, scores = tokenizer.convert_tokens_to_ids(["no", "yes"]), []
    for document in documents:
        ids = tokenizer.encode(f"<Instruct>: {task}\n<Query>: {QUERY}\n<Document>: {document}")
        ids = prefix + ids[: most - len(prefix) - len(suffix)] + suffix
        scores.append(model(torch.tensor([ids])).logits[0, -1, answers].softmax(0)[1].item())
    return scores


@pytest.mark.parametrize("name", ["cpu", "reference", CUDA, f"{CUDA}-float16"])
def test_vectors_are_those_of_sentence_transformers(embedder, name):
    texts = [*TEXTS[:2], TEXTS[2][:70]] if CUDA in name else TEXTS
    model = EncoderModel(Checkpoint.open(embedder), backend(name), 512)
    rows = np.concatenate(model.run(model.read(EmbedRequest(texts))))
    expected = SentenceTransformer(str(embedder)).encode(texts)
    np.testing.assert_allclose(rows, expected, atol=3e-3 if "16" in name else 1e-5)


def test_llm_chooses_a_prompt_by_name_and_a_cut_text_keeps_its_closing_token(embedder):
    oracle = SentenceTransformer(str(embedder))
    oracle.max_seq_length = 60
    with LLM(embedder, threads=1, max_model_len=60, truncate=True) as llm:
        for name, way in (("query", oracle.encode_query), ("document", oracle.encode_document)):
            rows = [each.outputs.embedding for each in llm.embed(TEXTS, prompt_name=name)]
            np.testing.assert_allclose(rows, way(TEXTS), atol=1e-5)
        with pytest.raises(ValueError, match="'title', but this model has query, document"):
            llm.embed(TEXTS, prompt_name="title")


def test_a_vector_has_the_same_bits_whatever_its_neighbours_and_threads(embedder):
    alone, packed = start_worker(embedder), start_worker(embedder, threads=2)
    rows = {text: encode(alone, EmbedRequest([text])).rows[0] for text in TEXTS}
    texts = [*TEXTS, *reversed(TEXTS)]
    assert np.array_equal(encode(packed, EmbedRequest(texts)).rows, [rows[t] for t in texts])


def test_a_causal_window_counts_the_token_itself(tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0}
    folder = save_qwen3_embedding(tmp_path, attention_bias=True, **window)
    rows = encode(start_worker(folder), EmbedRequest(TEXTS)).rows
    np.testing.assert_allclose(rows, SentenceTransformer(str(folder)).encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize("tied", [True, False])
def test_llm_scores_are_those_of_the_model_card(tmp_path, tied):
    folder = save_qwen3_reranker(tmp_path, tied)
    with LLM(folder, task="score", threads=1) as llm:
        for task in (None, "Find the bee"):
            scores = [each.outputs.score for each in llm.score(QUERY, TEXTS, instruction=task)]
            expected = as_the_model_card(folder, TEXTS, task or TASK)
            np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_only_the_texts_of_a_long_pair_are_cut(reranker):
    worker = start_worker(reranker)
    documents = [TEXTS[0], TEXTS[2] * 3, ""]
    with pytest.raises(TooLong, match=r"documents\[1\]"):
        encode(worker, RerankRequest(QUERY, documents))
    scores = encode(worker, RerankRequest(QUERY, documents, 350)).rows[:, 0]
    np.testing.assert_allclose(scores, as_the_model_card(reranker, documents, most=350), atol=1e-5)

    [ids] = encode(worker, RerankRequest("q" * 9000, ["d" * 900], 350)).token_ids
    text = AutoTokenizer.from_pretrained(reranker).decode(ids)
    assert len(ids) == 350 and text.startswith(PREFIX) and text.endswith("d" * 20 + SUFFIX)
    assert "q" * 20 + "\n<Document>: d" in text
    with pytest.raises(InvalidRequest, match="no room in 100"):
        encode(worker, RerankRequest(QUERY, documents, 100))


def test_a_saved_cross_encoder_keeps_its_template_instruction_and_activation(reranker, tmp_path):
    template = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}\n{% endfor %}So"
    oracle = CrossEncoder(
        str(reranker),
        processor_kwargs={"chat_template": template},
        activation_fn=torch.nn.Identity(),
        prompts={"query": "Is it apt?"},
        default_prompt_name="query",
    )
    oracle.save(str(tmp_path), create_model_card=False)
    with LLM(tmp_path, threads=1) as llm:
        for task in (None, "Find the bee"):
            scores = [each.outputs.score for each in llm.score(QUERY, TEXTS, instruction=task)]
            expected = oracle.predict([(QUERY, text) for text in TEXTS], prompt=task)
            np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_quantised_weights_are_read_with_their_scales(reranker, tmp_path):
    plain = shutil.copytree(reranker, tmp_path / "plain")
    folder, twin = save_quantised(plain, tmp_path, "AWQ", leave=("embed_tokens", "o_proj"))
    scores = encode(start_worker(folder), RerankRequest(QUERY, TEXTS)).rows[:, 0]
    np.testing.assert_allclose(scores, as_the_model_card(twin, TEXTS), atol=2e-2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"is_causal": False}, "is_causal False"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "own.Model"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "lacks the tensor score"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
    ],
)
def test_a_variant_that_would_be_computed_wrongly_is_refused(reranker, tmp_path, change, message):
    folder = shutil.copytree(reranker, tmp_path / "changed")
    edit_json(folder / "config.json", **change)
    with pytest.raises(ModelError, match=message):
        start_worker(folder)
