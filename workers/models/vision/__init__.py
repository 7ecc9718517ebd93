"""Vision towers, which turn images into embeddings for a decoder."""
