"""Trains with TRL's own GRPOTrainer and LoRA, and reports the gap between its logprobs and ours.

This needs `trl` and `datasets`. TRL imports `vllm` even in server mode, so an empty one is made.
"""

import argparse
import sys
import tempfile
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[2]))

from bench.common.measure import print_table
from support.cluster import Server

VLLM_MODULES = (
    "vllm",
    "vllm.sampling_params",
    "vllm.utils.network_utils",
    "vllm.distributed.weight_transfer.nccl_common",
    "vllm.distributed.weight_transfer.packed_tensor",
)
GAP = "sampling/sampling_logp_difference"


def pretend_vllm(folder):
    metadata = Path(folder, "vllm-0.32.0.dist-info", "METADATA")
    metadata.parent.mkdir()
    metadata.write_text("Name: vllm\nVersion: 0.32.0\n")
    metadata.with_name("top_level.txt").write_text("vllm\n")
    sys.path.append(folder)
    for name in VLLM_MODULES:
        sys.modules[name] = mock.MagicMock(__spec__=ModuleSpec(name, None))


def train(model, url, folder, steps, **sampling):
    """Return the log of each step."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    def letters(completions, **_):
        return [float(text.count("e")) for text in completions]

    config = GRPOConfig(
        output_dir=folder,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        max_steps=steps,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=12,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **sampling,
    )
    trainer = GRPOTrainer(
        model,
        reward_funcs=letters,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": ["The weather today is", "My dog likes"] * 4}),
        peft_config=LoraConfig(r=8, target_modules=["q_proj", "v_proj"]),
    )
    trainer.train()
    return [log for log in trainer.state.log_history if "grad_norm" in log]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        pretend_vllm(folder)
        requests = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
        model = {"model": args.model, "lora": {"folder": folder}, "requests": requests}
        runs = [{"temperature": 1.0}, {"temperature": 0.7}, {"temperature": 0.7, "top_k": 20}]
        with Server({"models": [model]}) as server:
            for index, sampling in enumerate(runs):
                logs = train(args.model, server.url, f"{folder}/{index}", args.steps, **sampling)
                assert len(logs) == args.steps and any(log["grad_norm"] > 0 for log in logs)
                mean = sum(log[f"{GAP}/mean"] for log in logs) / len(logs)
                largest = max(log[f"{GAP}/max"] for log in logs)
                rows.append((str(sampling), round(mean, 5), round(largest, 5)))
    print_table(["Sampling", "Mean gap for a token", "Largest gap"], rows)


if __name__ == "__main__":
    main()
