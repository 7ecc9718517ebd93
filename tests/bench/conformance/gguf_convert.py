"""Runs llama.cpp's converter on many tiny checkpoints in one process, for the checks here.

The converter knows only real tokenizers, so it is told that the tiny one is GPT-2's.
"""

import json
import logging
import shutil
import sys
from pathlib import Path

llama_cpp, *folders = map(Path, sys.argv[1:])
sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]  # it needs its own `gguf`

import gguf  # noqa: E402
from conversion import get_model_class  # noqa: E402
from conversion.base import TextModel  # noqa: E402
from conversion.llama import LlamaModel  # noqa: E402

logging.disable(logging.WARNING)
TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
LlamaModel.set_vocab = TextModel._set_vocab_gpt2

for folder in folders:
    config = json.loads((folder / "config.json").read_text())
    [architecture] = config["architectures"]
    converter = get_model_class(architecture)
    if "target_folder" in config:  # a drafting head of `heads.py`, which has its target's tokenizer
        target_folder = Path(config["target_folder"])
        for file in target_folder.glob("tokenizer*"):
            shutil.copy(file, folder)
        options = {"eager": True, "target_model_dir": target_folder}
        converter(folder, gguf.LlamaFileType.ALL_F32, folder / "F32.gguf", **options).write()
        continue
    converter.set_vocab = TextModel._set_vocab_gpt2
    # Transformers writes no drafting layer, but `heads.py` adds one.
    converter.no_mtp = "Qwen3_5" in architecture and "mtp_num_hidden_layers" not in config
    fuses = gguf.MODEL_TENSOR.FFN_GATE_UP_EXP in gguf.MODEL_TENSORS[converter.model_arch]
    layouts = {
        "F32": {},
        "fused": {"fuse_qkv": True, "fuse_gate_up_exps": fuses},
        "split": {"split_max_tensors": 12},
    }
    for name, options in layouts.items():
        target = folder / f"{name}.gguf"
        converter(folder, gguf.LlamaFileType.ALL_F32, target, eager=True, **options).write()
