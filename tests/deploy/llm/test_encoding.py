import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from prefixserve import LLM, PoolingParams
from support.cluster import ENCODER

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY, TEXTS = "Where do bees live?", ["In a hive.", "The train to the coast is late.", "Honey."]


@pytest.fixture(scope="module")
def embedder():
    with LLM(ENCODER, threads=1) as llm:
        yield llm


def test_vectors_and_their_cosines_are_sentence_transformers(embedder):
    query, *expected = SentenceTransformer(ENCODER, device="cpu").encode([QUERY, *TEXTS])
    outputs = embedder.embed(TEXTS)
    np.testing.assert_allclose([each.outputs.embedding for each in outputs], expected, atol=1e-5)
    assert outputs[1].prompt_token_ids == embedder.get_tokenizer().encode(TEXTS[1])
    scores = [each.outputs.score for each in embedder.score(QUERY, TEXTS)]
    np.testing.assert_allclose(scores, expected @ query, atol=1e-5)


def test_a_long_input_is_refused_or_truncated_and_vectors_can_be_cut(embedder):
    with pytest.raises(ValueError, match=r"Item 1: .*tokens"):
        embedder.embed(["a", "bee " * 999])
    cut = PoolingParams(dimensions=8)
    [output] = embedder.embed("bee " * 999, truncate_prompt_tokens=10, pooling_params=cut)
    assert (len(output.prompt_token_ids), output.outputs.hidden_size) == (10, 8)
    with pytest.raises(ValueError, match="use embed or score"):
        embedder.generate("a")


def test_scores_are_a_cross_encoders():
    expected = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in TEXTS])
    with LLM(RERANKER, task="score", threads=1) as llm:
        for queries in QUERY, [QUERY] * 3:
            scores = [each.outputs.score for each in llm.score(queries, TEXTS)]
            np.testing.assert_allclose(scores, expected, atol=1e-4)
        with pytest.raises(ValueError, match="2 queries for 3 documents"):
            llm.score([QUERY] * 2, TEXTS)
