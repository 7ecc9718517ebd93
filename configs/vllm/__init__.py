"""vLLM's options, which `LLM` takes as keywords and `prefixserve serve` as flags."""
