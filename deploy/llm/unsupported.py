"""The methods of vLLM's `LLM` that ours lacks, each with its reason."""

_NO_MODULE = "the model is not a torch module that other code can run"
_ONE_CALL = "update_weights does a whole update in one call"
_NO_PROFILER = "there is no built-in profiler"

UNSUPPORTED_METHODS = {
    "from_engine_args": "give the arguments to LLM as keywords",
    "collective_rpc": _NO_MODULE,
    "apply_model": _NO_MODULE,
    "start_profile": _NO_PROFILER,
    "stop_profile": _NO_PROFILER,
    "get_metrics": "only the server keeps metrics; each output has its own token counts",
    "release_kv_cache_memory": "use sleep",
    "init_weight_transfer_engine": _ONE_CALL,
    "shutdown_weight_transfer_engine": _ONE_CALL,
    "start_weight_update": _ONE_CALL,
    "finish_weight_update": _ONE_CALL,
    "start_draft_weight_update": "a draft model keeps the weights that it loaded",
    "get_weight_version": "each output names the weights that gave it",
    "update_weight_version": "give update_weights a weight_version",
}
