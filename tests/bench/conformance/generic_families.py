"""Serves a tiny random model of each causal family that uses transformers' attention interface.

    python tests/bench/conformance/generic_families.py [MODEL_TYPE...]

Each is compared with transformers' plain forward pass over a chunked prompt and the tokens decoded
after it, and with its own bits in another batch. Without arguments, this writes
docs/results/generic_families.json.
"""

import inspect
import json
import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).parents[2]))

from prefixserve.workers.models.architectures.registry import describe
from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from prefixserve.workers.models.generic.spec import GenericSpec
from support.checkpoints import save_model
from support.families import assert_matches_transformers, has_same_bits_in_a_batch
from support.shrunk import random_checkpoint_model, shrunk

RESULTS = Path(__file__).parents[3] / "docs/results/generic_families.json"
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
# What a family needs besides smaller sizes, where its default config is not a whole model's.
FIXES = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}},
        "head_dim": 128,
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1}
    | {"layer_types": None, "initializer_range": 1.0},  # its learned scales are divided by this
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1},
}


def uses_attention_interface(class_name):
    module = inspect.getmodule(getattr(transformers, class_name))
    return hasattr(module, "ALL_ATTENTION_FUNCTIONS")


def tiny_config(model_type):
    fields = shrunk(transformers.AutoConfig.for_model(model_type).to_dict())
    if "is_decoder" in fields:
        fields["is_decoder"] = True
    fields |= FIXES.get(model_type, {})
    return transformers.AutoConfig.for_model(**fields | {"model_type": model_type})


def outcome(model_type, folder):
    """Return how the family fares, and any detail."""
    try:
        try:
            config = tiny_config(model_type)
        except Exception:  # if it is refused even so, there is no need to shrink it
            transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
            describe(Checkpoint.open(folder))
            raise
        if config.is_encoder_decoder:  # the causal class is its decoder alone
            config.is_encoder_decoder = False
        config.save_pretrained(folder)
        spec = describe(Checkpoint.open(folder))
        model = random_checkpoint_model(config)
        save_model(folder, model)
        config.save_pretrained(folder)  # a multimodal model's, and not just its decoder's
        engine = assert_matches_transformers(folder, oracle=model, kv_cache_gb=0.1)
    except ModelError as error:
        return "refused", str(error).replace(f"model {folder!r} ", "")
    except AssertionError as error:
        return "WRONG", " ".join(str(error).split())
    except Exception as error:
        return "untested", f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    varying = ", ".join(getattr(spec, "batch_dependent", ()))
    if not varying and not has_same_bits_in_a_batch(engine):
        return "WRONG", "its bits depend on the batch"
    way = "transformers" if isinstance(spec, GenericSpec) else "native"
    return way, varying and f"bits may vary with the batch, in {varying}"


def main(chosen):
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    results = {}
    for model_type, class_name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if (model_type in chosen or not chosen) and uses_attention_interface(class_name):
            with tempfile.TemporaryDirectory() as folder:
                results[model_type] = outcome(model_type, folder)
            print(model_type, *results[model_type], flush=True)
    counts = Counter(way for way, _ in results.values())
    print(dict(counts))
    if not chosen:
        families = {name: ": ".join(filter(None, result)) for name, result in results.items()}
        report = {"transformers": transformers.__version__, "counts": counts, "families": families}
        RESULTS.write_text(json.dumps(report, indent=1) + "\n")
    return "WRONG" in counts


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
