"""Models that embed or rerank: a file for each family, and the heads that follow them."""
