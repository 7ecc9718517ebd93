"""The routes that encoders answer: embeddings, reranking and scoring."""
