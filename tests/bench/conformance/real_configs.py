"""Runs `prefixserve check` on real configs, and serves each shrunken, with random weights.

The weights are not quantised, even where a config declares a quantisation, and images are off.
"""

import argparse
import contextlib
import io
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import transformers

sys.path.insert(0, str(Path(__file__).parents[2]))
from prefixserve.deploy.cli.check import check_model
from prefixserve.workers.models.checkpoint import Checkpoint
from support.checkpoints import save_model
from support.families import assert_matches_transformers
from support.shrunk import LAYERS, random_checkpoint_model, shrunk


def small_fields(fields):
    """Shrink a config, but keep its heads' size, which its rotary parameters may depend on."""
    small = shrunk(fields)
    if "text_config" in fields:
        return small | {"text_config": small_fields(fields["text_config"])}
    if "hidden_size" in fields and "num_attention_heads" in fields:
        size = fields["hidden_size"] // fields["num_attention_heads"]
        small["hidden_size"] = size * small["num_attention_heads"]
        if "head_dim" in fields:
            small["head_dim"] = fields["head_dim"]
    if fields.get("layers_block_type"):  # Nemotron-H
        small["layers_block_type"] = list(dict.fromkeys(fields["layers_block_type"]))
        small |= {"mamba_num_heads": 8, "moe_latent_size": 32}
    if "cross_attention_layers" in fields:
        small["cross_attention_layers"] = [LAYERS - 1]
    return small | {"max_position_embeddings": fields.get("max_position_embeddings", 512)}


def start(path, folder):
    """Serve the shrunken model, and compare it with transformers."""
    (folder / "config.json").write_text(path.read_text())
    full = Checkpoint.open(str(folder)).config
    config = transformers.AutoConfig.for_model(**small_fields(full.to_dict()))
    text = config.to_json_string(use_diff=False)
    vars(config).pop("quantization_config", None)
    if hasattr(config, "time_step_limit"):  # transformers cannot clamp to a float64's maximum
        config.time_step_limit = (config.time_step_limit[0], float("inf"))
    is_multimodal = "vision_config" in config.sub_configs
    auto = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
    model = random_checkpoint_model(config, getattr(transformers, auto))
    save_model(folder, model)
    (folder / "config.json").write_text(text)
    settings = {"max_context_tokens": 256, "images": {"max_count": 0}, "kv_cache_gb": 0.1}
    assert_matches_transformers(str(folder), oracle=model, **settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, nargs="+")
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    paths = parser.parse_args().configs
    served = 0
    for path in paths:
        report = io.StringIO()
        try:
            with contextlib.redirect_stdout(report):
                check_model([str(path)])
        except Exception:
            print(path.stem, "is refused:", report.getvalue().splitlines()[0].partition(": ")[2])
            continue
        try:
            with tempfile.TemporaryDirectory() as folder:
                start(path, Path(folder))
        except Exception as error:
            print(path.stem, "passes the check, and FAILS:", " ".join(repr(error).split())[:300])
            continue
        served += 1
        print(path.stem, *(line for line in report.getvalue().splitlines() if " Runs " in line))
    print(served, "of", len(paths), "are served")


if __name__ == "__main__":
    main()
