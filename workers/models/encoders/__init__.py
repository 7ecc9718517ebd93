"""Models that embed or rerank: a file for each family, and what turns their states into rows."""
