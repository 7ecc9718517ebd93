"""The methods of vLLM's `LLM` that ours lacks, each with its reason."""

_NO_MODULE = "the model is not a torch module that other code can run"
_NO_PROFILER = "there is no built-in profiler"

UNSUPPORTED_METHODS = {
    "from_engine_args": "give the arguments to LLM as keywords",
    "collective_rpc": _NO_MODULE,
    "apply_model": _NO_MODULE,
    "start_profile": _NO_PROFILER,
    "stop_profile": _NO_PROFILER,
    "get_metrics": "only the server keeps metrics; each output has its own token counts",
}
