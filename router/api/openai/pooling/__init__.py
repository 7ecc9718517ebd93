"""The routes that encoders answer: embeddings, classification, pooling, reranking and scoring."""
