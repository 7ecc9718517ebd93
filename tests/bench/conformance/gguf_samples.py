"""Renews `support/gguf_samples.jsonl`, with which the tests check each family without llama.cpp."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.gguf_families import FAMILIES
from support.gguf_files import GgufContent
from support.gguf_samples import RECORDS, SAMPLE_PROMPT, records, sample

FUSED = ("qwen2", "llama", "qwen3_5_moe_text")


def outline(family, content):
    architecture = content.metadata["general.architecture"]
    own = {
        k.partition(".")[2]: v for k, v in content.metadata.items() if k.startswith(architecture)
    }
    if "rope.scaling.yarn_truncate" in own:  # llama.cpp truncates whatever the file says
        own["rope.scaling.yarn_truncate"] = True
    tensors = {name: data for name, (data, _) in content.tensors.items()}
    rotary = {name: tensors.pop(name).tolist() for name in [*tensors] if name.startswith("rope_")}
    shapes = {name: "x".join(map(str, data.shape)) for name, data in tensors.items()}
    names = {"family": family, "architecture": architecture}
    return names | {"keys": own, "values": rotary, "shapes": shapes}


def build_peer(llama_cpp, program):
    libraries, source = llama_cpp / "build/bin", Path(__file__).with_name("llama_logits.cpp")
    headers = [f"-I{llama_cpp / folder}" for folder in ("include", "ggml/include")]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"]
    subprocess.run(["c++", "-w", *headers, source, *linking, "-o", program], check=True)
    return program


def peer_logprobs(peer, file):
    done = subprocess.run([peer, file, *map(str, SAMPLE_PROMPT)], capture_output=True)
    assert done.returncode == 0, done.stderr[-1000:]
    logprobs, ids = torch.tensor([*map(float, done.stdout.split())]).log_softmax(0).topk(8)
    return {id: round(x, 4) for id, x in zip(ids.tolist(), logprobs.tolist(), strict=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="its source, built in build/")
    parser.add_argument("converted", type=Path, help="the folder of `gguf_families.py --keep`")
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help="those to renew")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        peer = build_peer(args.llama_cpp.resolve(), Path(folder, "logits"))
        renewed = dict(records())
        for family in args.families:
            source = args.converted / family / ("fused.gguf" if family in FUSED else "F32.gguf")
            record = outline(family, GgufContent.read(source))
            file = sample(record=record).write(Path(folder, "sample.gguf"))
            record["logprobs"] = peer_logprobs(peer, file)
            renewed[family] = record
    lines = [json.dumps(record, separators=(",", ":")) + "\n" for record in renewed.values()]
    RECORDS.write_text("".join(lines))


if __name__ == "__main__":
    main()
