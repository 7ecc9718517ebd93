"""Every family, from tiny random files that llama.cpp's converter and `llama-quantize` wrote.

Float files must give the logprobs that transformers gives for the original. A quantised file must
give those of a float twin that `gguf` decoded: on the reference exactly, and on the CPU kernels up
to their rounding of activations.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from prefixserve.workers.models.checkpoint import Checkpoint

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.checkpoints import CHAT_TEMPLATE, save_model
from support.gguf_families import FAMILIES, family_model
from support.gguf_files import GgufContent, all_logprobs, oracle_logprobs

MORE_TYPES = {
    "llama": "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q5_K_M Q6_K IQ4_NL IQ4_XS F16 BF16",
    "gpt_oss": "MXFP4_MOE",
}
EXACT, ROUNDED = 1e-3, 0.1  # the largest difference, and the mean one


def save_as_on_the_hub(folder, name, model):
    """Where today's transformers writes a checkpoint in a way that the converter does not know."""
    save_model(folder, model)
    config = json.loads((folder / "config.json").read_text())
    if name.startswith("granitemoehybrid"):
        old = {"full_attention": "attention", "linear_attention": "mamba"}
        config["layer_types"] = [old.get(kind, kind) for kind in config["layer_types"]]
    if name.startswith("nemotron_h"):
        pattern = FAMILIES[name]["hybrid_override_pattern"]
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        config["rms_norm_eps"] = config["layer_norm_epsilon"]
        del config["layers_block_type"]
        if "E" not in pattern:
            for key in ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"):
                del config[key]
            config["model_type"] = "unknown"  # or transformers would put the defaults back
    if name == "qwen3_vl_moe_text":
        weights = {k: (v.mT if ".experts." in k else v) for k, v in model.state_dict().items()}
        save_file({k: v.contiguous() for k, v in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def differences(folder, name, model, quantise):
    """Each file's label, its difference, and the most that is allowed."""
    expected = oracle_logprobs(model)
    for layout in ("F32", "fused", "split"):
        file = sorted(folder.glob(f"{layout}*.gguf"))[-1]
        yield layout, (all_logprobs(file) - expected).abs().max(), EXACT
    assert Checkpoint.open(str(file)).tokenizer.chat_template == CHAT_TEMPLATE
    for kind in ["Q4_K_M", *MORE_TYPES.get(name, "").split()]:
        file = folder / f"{kind}.gguf"
        subprocess.run(
            [quantise, folder / "F32.gguf", file, kind, "1"], check=True, capture_output=True
        )
        twin = all_logprobs(GgufContent.read(file).decoded().write(folder / "twin.gguf"))
        yield kind, (all_logprobs(file, "reference") - twin).abs().max(), EXACT
        yield f"{kind} on the CPU", (all_logprobs(file) - twin).abs().mean(), ROUNDED


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="its source, built in build/")
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--keep", type=Path, help="a folder for the files, which a rerun reuses")
    args = parser.parse_args()
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(args.keep or scratch, name) for name in args.families}
        models = {name: family_model(name) for name in folders}
        if new := {n: at for n, at in folders.items() if not (at / "fused.gguf").exists()}:
            for name, folder in new.items():
                save_as_on_the_hub(folder, name, models[name])
            script = Path(__file__).with_name("gguf_convert.py")
            subprocess.run([sys.executable, script, args.llama_cpp, *new.values()], check=True)
        quantise, failed = args.llama_cpp / "build/bin/llama-quantize", []
        for name, folder in folders.items():
            try:
                rows = list(differences(folder, name, models[name], quantise))
            except Exception as error:
                rows = [(f"{error!r} {getattr(error, 'stderr', b'')[-300:]}", 1, 0)]
            failed += [f"{name}, {label}" for label, found, most in rows if not found <= most]
            print(f"{name}:", ", ".join(f"{label} {x:.1e}" for label, x, _ in rows), flush=True)
    sys.exit("\n".join(["Failed:", *failed]) if failed else None)


if __name__ == "__main__":
    main()
