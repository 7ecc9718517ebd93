"""Checks that this checkout's tokens, logprobs and vectors equal a release's, bit for bit.

FOLDER keeps the models and the release's answers, which hold only for this machine's CPU.
"""

import argparse
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.release.releases import environment, export
from support.cluster import ENCODER, Server

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SCALED = {"factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": ("float32", {"rope_parameters": LLAMA3, "attention_bias": True}),
    "mistral": ("bfloat16", {"sliding_window": 24}),
    "qwen2": ("float16", {"use_sliding_window": True, "sliding_window": 32}),
    "qwen3": ("bfloat16", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "gemma3_text": ("bfloat16", {"num_hidden_layers": 7, "sliding_window": 20}),
}
TEXT = "The river rose all night, and by morning the old bridge stood alone in the water. " * 3
SCHEMA = {"properties": {"town": {"type": "string"}, "depth": {"type": "integer"}}}
WAYS = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.9, "top_p": 0.9, "seed": 7, "n": 2, "repetition_penalty": 1.1},
    "beams": {"beam_width": 3, "n": 2},
    "schema": {
        "seed": 7,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    },
}


def write_inputs(folder):
    import torch

    from support.adapters import save_adapter
    from support.checkpoints import save_tiny_model
    from support.images import image_part, save_tiny_vision_model, shapes

    models = {"real": REAL}
    for name, (dtype, config) in FAMILIES.items():
        models[name] = save_tiny_model(folder / name, name, dtype=getattr(torch, dtype), **config)
    for name, model in models.items():
        save_adapter(folder / f"{name}-adapter", model, spread=0.02)
    vision = {"real-vision": REAL_VISION, "vision": save_tiny_vision_model(folder / "vision")}
    inputs = {"models": models, "vision": vision, "image": image_part(shapes(), detail="low")}
    (folder / "inputs.json").write_text(json.dumps(inputs))


def answers(folder, env):
    inputs = json.loads((folder / "inputs.json").read_text())
    models = [
        {"model": model, "served_model_name": name, "kv_cache_gb": 0.1, "max_step_tokens": 128}
        for name, model in (inputs["models"] | inputs["vision"]).items()
    ]
    for model in models[: len(inputs["models"])]:
        adapter = f"{model['served_model_name']}-adapter"
        model["lora"] = {"adapters": {adapter: str(folder / adapter)}}
    settings = {"models": models, "encoders": [{"model": ENCODER}, {"model": RERANKER}]}
    with Server(settings, env=env) as server:
        return {
            name: server.http.post(route, json=body).raise_for_status().json()[field]
            for name, route, field, body in requests(inputs)
        }


def requests(inputs):
    chat = {"max_tokens": 24, "logprobs": True, "top_logprobs": 5, "return_token_ids": True}
    texts = [*inputs["models"], *(f"{name}-adapter" for name in inputs["models"])]
    for model in (*texts, *inputs["vision"]):
        content = [inputs["image"]] * (model in inputs["vision"]) + [{"type": "text", "text": TEXT}]
        body = chat | {"model": model, "messages": [{"role": "user", "content": content}]}
        for way, fields in WAYS.items():
            yield f"{model}, {way}", "/v1/chat/completions", "choices", body | fields
        echo = {"model": model, "prompt": TEXT, "echo": True, "logprobs": 2, "max_tokens": 0}
        yield f"{model}, prompt", "/v1/completions", "choices", echo
    yield "embeddings", "/v1/embeddings", "data", {"input": [TEXT, "A bridge."]}
    yield "reranking", "/v1/rerank", "results", {"query": "Floods", "documents": [TEXT, "A cat."]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("--record", action="store_true", help="Only the release's answers.")
    arguments = parser.parse_args()
    folder, recording = arguments.folder, arguments.folder / f"{arguments.commit}.json"
    if not (folder / "inputs.json").exists():
        write_inputs(folder)
    if not recording.exists():
        with TemporaryDirectory() as scratch:
            env = environment(export(arguments.commit, scratch))
            recording.write_text(json.dumps(answers(folder, env)))
    if not arguments.record:
        released, current = json.loads(recording.read_text()), answers(folder, {})
        different = [name for name in released if released[name] != current[name]]
        print(f"{len(released) - len(different)} of {len(released)} answers are equal")
        sys.exit(f"different: {'; '.join(different)}" if different else 0)


if __name__ == "__main__":
    main()
