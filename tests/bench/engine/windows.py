"""KV held at eight windows of context by a model with five windowed layers in six."""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.checkpoints import save_tiny_model
from support.engines import make_engine, make_request

WINDOW, LAYERS = 512, 6


def bytes_held(layer_types):
    with tempfile.TemporaryDirectory() as folder:
        config = {"sliding_window": WINDOW, "layer_types": layer_types}
        save_tiny_model(
            folder, "gemma3_text", num_hidden_layers=LAYERS, max_position_embeddings=8192, **config
        )
        engine = make_engine(folder, kv_cache_gb=0.1, speculation={"drafter": "none"})
    engine.add(engine.prepare(make_request([5 + at % 200 for at in range(8 * WINDOW - 1)], 2)))
    while not engine.step():
        pass
    return engine.load().blocks_used * engine.runner.decoder.block_bytes(16)


if __name__ == "__main__":
    mixed = bytes_held(["sliding_attention"] * (LAYERS - 1) + ["full_attention"])
    full = bytes_held(["full_attention"] * LAYERS)
    print(f"{mixed:,} bytes against {full:,}: {mixed / full:.3f}")
