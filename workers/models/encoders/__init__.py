"""Models that embed, rerank or classify: a file for each family, and the heads that follow."""
