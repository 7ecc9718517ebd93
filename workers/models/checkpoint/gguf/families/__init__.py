"""Translates a GGUF file's metadata into the config that transformers would have.

`FAMILIES` holds a function for each value of `general.architecture`.
"""

from collections.abc import Callable
from functools import partial

from ...files import ModelError
from ..file import GgufFile
from ..names import unknown_tensors
from . import dense, hybrids, mixtures
from .metadata import Config, Metadata

FAMILIES: dict[str, Callable[[Metadata], Config]] = {
    "llama": dense.llama,
    "mistral3": dense.mistral3,
    "qwen2": partial(dense.qwen, model_type="qwen2"),
    "qwen2vl": partial(dense.qwen, model_type="qwen2"),
    "qwen3": partial(dense.qwen, model_type="qwen3"),
    "qwen3vl": partial(dense.qwen, model_type="qwen3"),
    "phi3": dense.phi3,
    "glm4": dense.glm4,
    "smollm3": dense.smollm3,
    "gemma2": dense.gemma2,
    "gemma3": dense.gemma3,
    "gemma4": dense.gemma4,
    "qwen3moe": mixtures.qwen3_moe,
    "qwen3vlmoe": mixtures.qwen3_moe,
    "gpt-oss": mixtures.gpt_oss,
    "glm4moe": mixtures.glm4_moe,
    "minimax-m2": mixtures.minimax_m2,
    "deepseek2": mixtures.deepseek2,
    "qwen35": hybrids.qwen3_5,
    "qwen35moe": hybrids.qwen3_5,
    "lfm2": hybrids.lfm2,
    "lfm2moe": hybrids.lfm2,
    "granite": hybrids.granite,
    "granitemoe": hybrids.granite,
    "granitehybrid": hybrids.granite,
    "nemotron_h": hybrids.nemotron_h,
    "nemotron_h_moe": hybrids.nemotron_h,
}


def read_config(file: GgufFile) -> Config:
    """Return the file's config, or raise `ModelError` for a model that is not supported."""
    if file.architecture not in FAMILIES:
        raise ModelError(
            f"{file.name} has the GGUF architecture {file.architecture!r}; "
            f"supported: {', '.join(FAMILIES)}"
        )
    metadata = Metadata(file)
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise ModelError(f"{file.name} has general.type {kind!r}; supported: model")
    if metadata.get("attention.causal") is False or metadata.get("pooling_type"):
        raise ModelError(f"{file.name} is an embedder or a reranker, which need safetensors")
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        raise ModelError(f"{file.name} has Hadamard-rotated weights, which are not supported")
    try:
        config = FAMILIES[file.architecture](metadata)
    except ModelError:
        raise
    except (TypeError, ValueError, ZeroDivisionError, LookupError) as error:
        raise ModelError(f"{file.name} has unusable {file.architecture} keys: {error}") from error
    for name in unknown_tensors(file, metadata.layers):
        raise ModelError(f"{file.name} has the tensor {name}, which no supported layer uses")
    return config


def read_sampling(file: GgufFile) -> Config:
    """Return the sampling defaults that the converter kept of generation_config.json."""
    names = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
    names |= {name: name for name in ("top_k", "top_p", "min_p")}
    values = {field: file.metadata.get(f"general.sampling.{key}") for field, key in names.items()}
    defaults = {field: value for field, value in values.items() if value is not None}
    if defaults:
        defaults["do_sample"] = True
    return defaults | {"suppress_tokens": file.metadata.get("tokenizer.ggml.suppress_tokens")}
