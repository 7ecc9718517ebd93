"""Tensor and pipeline parallelism, in which one worker is several processes, called ranks.

Rank 0, the leader, has the engine. The other ranks, its followers, run what it sends them.
With several pipeline stages, the ranks are numbered stage by stage.
"""
