"""Encoders and cross-encoders against sentence-transformers."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

from prefixserve.kernels.cpu.build import instruction_sets
from prefixserve.kernels.reference.backend import ReferenceKernels
from prefixserve.workers.common.protocol.encoding import EmbedRequest, RerankRequest
from prefixserve.workers.common.protocol.errors import InvalidRequest
from prefixserve.workers.embedding.model import EncoderModel
from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from prefixserve.workers.models.encoders.head import POOLINGS
from support.backends import CUDA, backend
from support.encoders import (
    EMBEDDER,
    POSITIONS,
    RERANKER,
    edit_json,
    encode,
    save_tiny_encoder,
    start_worker,
)

FAMILIES = ["bert", "roberta", "xlm-roberta", "camembert", "mpnet"]
WORDS = ["a", "Some Longer text", "<pad> in <pad> it", " spaced out ", "x" * 40]
QUERY = "How do bees find flowers?"
PASSAGES = [
    "Bees see ultraviolet patterns on petals and follow scent to flowers.",
    "The 7:40 to Zürich leaves from platform 3.",
    "蜜蜂通过舞蹈传递花的位置 🐝",
    "honey",
    "A forager dances to tell the hive where she found nectar. " * 40,
]


def assert_embeds_alike(folder):
    expected = SentenceTransformer(str(folder)).encode(WORDS)
    rows = encode(start_worker(folder), EmbedRequest(WORDS, -1)).rows
    np.testing.assert_allclose(rows, expected, atol=1e-4)


def save_with_modules(folder, *modules):
    transformer = SentenceTransformer(save_tiny_encoder(folder / "bare"))[0]
    model = SentenceTransformer(modules=[transformer, *modules])
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model"


@pytest.fixture(scope="module")
def minilm():
    return start_worker(EMBEDDER)


def test_minilm_agrees_with_sentence_transformers(minilm):
    oracle = SentenceTransformer(EMBEDDER)
    result = encode(minilm, EmbedRequest(PASSAGES, -1))
    assert (result.rows * oracle.encode(PASSAGES)).sum(1).min() >= 0.9999
    np.testing.assert_allclose(np.linalg.norm(result.rows, axis=1), 1, atol=1e-6)
    assert result.tokens == oracle.preprocess(PASSAGES)["attention_mask"].sum()

    short = oracle.encode(PASSAGES[:2], truncate_dim=100, normalize_embeddings=True)
    rows = encode(minilm, EmbedRequest(PASSAGES[:2], dimensions=100)).rows
    np.testing.assert_allclose(rows, short, atol=1e-5)


def test_a_vector_has_the_same_bits_alone_packed_or_shuffled(minilm):
    alone = {text: encode(minilm, EmbedRequest([text], -1)).rows[0] for text in PASSAGES}
    for texts in (PASSAGES, random.Random(0).sample(PASSAGES * 2, 10)):
        packed = encode(minilm, EmbedRequest(texts, -1)).rows
        assert np.array_equal(packed, [alone[text] for text in texts])


def test_texts_of_one_length_each_get_their_own_vector(minilm):
    """The second replays the pass that the first recorded."""
    texts = ["red bee", "old train"]
    alone = [encode(minilm, EmbedRequest([text])).rows[0] for text in texts]
    assert np.array_equal(alone, encode(minilm, EmbedRequest(texts)).rows)


def test_an_encoder_rounds_its_matmuls_only_when_asked(minilm):
    exact = encode(minilm, EmbedRequest(PASSAGES, -1)).rows
    plain, rounding = (
        start_worker(EMBEDDER, dtype="bfloat16", **asked)
        for asked in ({}, {"cpu_products": "bfloat16"})
    )
    rows = encode(rounding, EmbedRequest(PASSAGES, -1)).rows
    assert (rows * exact).sum(1).min() >= 0.9999
    assert np.array_equal(encode(rounding, EmbedRequest(PASSAGES[:1])).rows[0], rows[0])
    differs = not np.array_equal(rows, encode(plain, EmbedRequest(PASSAGES, -1)).rows)
    assert differs == ("avx512bf16" in instruction_sets())


def test_rerank_scores_match_the_cross_encoder_and_ignore_their_neighbours():
    expected = CrossEncoder(RERANKER).predict([(QUERY, p) for p in PASSAGES], batch_size=1)
    worker = start_worker(RERANKER)
    scores = encode(worker, RerankRequest(QUERY, PASSAGES, -1)).rows[:, 0]
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    assert encode(worker, RerankRequest(QUERY, PASSAGES[2:3])).rows[0, 0] == scores[2]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_bare_encoder_is_mean_pooled(tmp_path, family):
    assert_embeds_alike(save_tiny_encoder(tmp_path, family))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_classifier_reranks_with_a_sigmoid(tmp_path, family):
    folder = save_tiny_encoder(tmp_path, family, reranks=True, hidden_act="gelu_new")
    expected = CrossEncoder(folder).predict([("the query", word) for word in WORDS])
    scores = encode(start_worker(folder), RerankRequest("the query", WORDS)).rows[:, 0]
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_a_saved_cross_encoder_keeps_its_activation(tmp_path):
    bare = save_tiny_encoder(tmp_path / "bare", reranks=True)
    oracle = CrossEncoder(bare, activation_fn=torch.nn.Tanh())
    oracle.save(str(tmp_path / "saved"), create_model_card=False)
    scores = encode(start_worker(tmp_path / "saved"), RerankRequest("q", WORDS)).rows[:, 0]
    np.testing.assert_allclose(scores, oracle.predict([("q", w) for w in WORDS]), atol=1e-5)


def test_widths_need_not_fill_a_vector_register(tmp_path):
    assert_embeds_alike(save_tiny_encoder(tmp_path, hidden_size=52, intermediate_size=100))


@pytest.mark.parametrize(("reranks", "dtype"), [(False, "float16"), (True, "float32")])
def test_the_cuda_back_end_agrees_with_the_reference(tmp_path, reranks, dtype):
    folder = save_tiny_encoder(tmp_path, reranks=reranks, num_hidden_layers=1)
    request = RerankRequest("q", WORDS[:3]) if reranks else EmbedRequest(WORDS[:3])
    models = (
        EncoderModel(Checkpoint.open(folder), kernels, 128)
        for kernels in (backend(f"{CUDA}-{dtype}"), ReferenceKernels())
    )
    actual, expected = (np.concatenate(model.run(model.read(request))) for model in models)
    np.testing.assert_allclose(actual, expected, atol=1e-2 if dtype == "float16" else 1e-5)


@pytest.mark.parametrize("name", ["cpu", "reference", CUDA])
def test_mpnet_biases_scores_by_distance_up_to_the_last_bucket(tmp_path, name):
    sizes = {"hidden_size": 60, "num_attention_heads": 3, "max_position_embeddings": 160}
    folder = save_tiny_encoder(tmp_path, "mpnet", initializer_range=0.2, **sizes)
    texts = ["near", " ".join(random.Random(0).choices("abcdefgh", k=156)), "x <pad> y"]
    oracle = SentenceTransformer(folder).encode(texts, output_value="token_embeddings")
    model = EncoderModel(Checkpoint.open(folder), backend(name), 256)
    rows = np.concatenate(model.run(model.read(EmbedRequest(texts))))
    np.testing.assert_allclose(rows, [states.mean(0).numpy() for states in oracle], atol=1e-5)


def test_a_prompt_that_pooling_must_leave_out_is_refused_and_plain_text_is_served(tmp_path):
    folder = save_with_modules(tmp_path, Pooling(64, include_prompt=False))
    edit_json(folder / "config_sentence_transformers.json", prompts={"query": "Q "})
    assert_embeds_alike(folder)
    with pytest.raises(InvalidRequest, match="out of pooling"):
        encode(start_worker(folder), EmbedRequest(WORDS, prompt_name="query"))


def test_robertas_limit_leaves_out_its_unused_positions(tmp_path):
    worker = start_worker(save_tiny_encoder(tmp_path, "roberta"))
    assert encode(worker, EmbedRequest(["a" * 100], -1)).tokens == POSITIONS - 2


@pytest.mark.parametrize("modes", ["cls", tuple(reversed(POOLINGS))])
def test_every_pooling_mode_is_followed(tmp_path, modes):
    assert_embeds_alike(save_with_modules(tmp_path, Pooling(64, modes)))


def test_older_pooling_flags_are_followed(tmp_path):
    folder = save_with_modules(tmp_path, Pooling(64))
    flags = {f"pooling_mode_{flag}": True for flag in ("lasttoken", "max_tokens", "cls_token")}
    config = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": False} | flags
    (folder / "1_Pooling/config.json").write_text(json.dumps(config))
    assert_embeds_alike(folder)


def test_dense_layers_a_default_prompt_lower_case_and_the_length_limit_are_followed(tmp_path):
    plain = Dense(24, 10, bias=False, activation_function=None)
    folder = save_with_modules(tmp_path, Pooling(64), Dense(64, 24), plain, Normalize())
    edit_json(folder / "sentence_bert_config.json", max_seq_length=12, do_lower_case=True)
    edit_json(
        folder / "config_sentence_transformers.json", prompts={"q": "Q "}, default_prompt_name="q"
    )
    assert_embeds_alike(folder)


def test_norms_under_their_tensorflow_names_are_found(tmp_path):
    path = save_tiny_encoder(tmp_path) + "/model.safetensors"
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(renamed, path, {"format": "pt"})
    assert_embeds_alike(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "electra"}, "model_type 'electra'; supported: bert, roberta, xlm-roberta"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type 'relative_key'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised with fp8"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"id2label": {0: "no", 1: "yes"}}, r"classifier.weight has the shape \(1, 64\)"),
    ],
)
def test_a_variant_that_would_be_computed_wrongly_is_refused(tmp_path, change, message):
    save_tiny_encoder(tmp_path, reranks=True)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(ModelError, match=message):
        start_worker(tmp_path)


def test_an_unknown_module_is_refused(tmp_path):
    save_tiny_encoder(tmp_path)
    modules = [
        {"type": f"models.{kind}", "path": ""} for kind in ("Transformer", "Pooling", "LSTM")
    ]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ModelError, match="has the modules Transformer, Pooling, LSTM"):
        start_worker(tmp_path)
