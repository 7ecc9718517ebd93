"""Tensor parallelism: a worker as several processes, its ranks. Rank 0 has the engine."""
