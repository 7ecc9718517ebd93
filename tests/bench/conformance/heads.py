"""Checks the drafting heads against the programs that publish their formats.

`speculators` runs that library's own EAGLE-3, DFlash and DSpark models on tiny random heads, and
compares their logits with those of the oracles that the tests use. `gguf` has llama.cpp's converter
write each kind of head, and compares the drafts made from those files with the same oracles.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.conformance.gguf_families import save_as_on_the_hub
from support.checkpoints import VOCABULARY, random_model, save_model, tiny_config
from support.drafting import assert_drafts_match, drafting_engine, record_drafts
from support.engines import make_request, run
from support.gguf_families import family_model
from support.heads import DFlash, Eagle3, Mtp

TOKENS = random.Random(0).choices(range(3, VOCABULARY), k=24)
ANCHOR = 17  # the drafts follow the token at this index
WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
SEPARATE = {
    "eagle3": (Eagle3, {"outputs": 250, "norm_before_residual": True}),
    "eagle3, norm_before_fc": (Eagle3, {"outputs": 250, "norm_before_fc": True}),
    "eagle3, fc_norm": (Eagle3, {"fc_norm": True, "norm_output": True, "own_input": True}),
    "eagle3, qwen3": (Eagle3, {"layers": {"model_type": "qwen3", "num_hidden_layers": 2}}),
    "dflash": (DFlash, {}),
    "dflash, causal layer": (DFlash, {"outputs": 250, "layers": WINDOW | {"sliding_window": 40}}),
    "dspark": (DFlash, {"outputs": 250, "markov_rank": 32}),
    "dspark, gated": (DFlash, {"markov_rank": 32, "markov_head_type": "gated"}),
}
# How each is saved for the converter, which reads only some heads.
CONVERTED = {
    "eagle3": ("speculators", "Eagle3DraftModel"),
    "eagle3, norm_before_fc": ("speculators", "Eagle3DraftModel"),
    "dflash": ("specforge", "DFlashDraftModel"),
    "dspark": ("speculators", "DSparkDraftModel"),
}
MTP_FAMILIES = (
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "glm4_moe",
    "glm4_moe_lite",
    "nemotron_h experts",
)


def separate_head(name):
    kind, fields = SEPARATE[name]
    return kind(random_model(tiny_config()), **fields)


def speculators_logits(oracle, folder):
    """Return the library's logits for the drafts after `ANCHOR`, given the true earlier ones."""
    from speculators import SpeculatorModel, SpeculatorModelConfig

    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.registered_model_class_from_config(config)(config).eval()
    target = oracle.target
    shared = {"embed_tokens.weight": target.model.embed_tokens.weight}
    shared["lm_head.weight"] = target.lm_head.weight
    stored = shared | load_file(Path(folder, "model.safetensors"))
    assert not model.load_state_dict(stored, strict=False).unexpected_keys
    ids, features = torch.tensor([TOKENS]), torch.cat(oracle.tapped(TOKENS), -1)
    if isinstance(oracle, Eagle3):
        rows = []
        model.lm_head.register_forward_hook(lambda *seen: rows.append(seen[-1][0, ANCHOR - 1]))
        model(features[:, :-1], ids[:, 1:], torch.zeros_like(ids[:, 1:]), ttt_steps=3)
        return torch.stack(rows)
    is_anchor = (torch.arange(len(TOKENS)) == ANCHOR)[None]
    inputs = features, ids, is_anchor, features[..., : oracle.size], torch.zeros_like(ids)
    states, logits, *_ = model._backbone_forward(*inputs, max_anchors=1)
    if oracle.kind == "dflash":
        return logits[0, 1:4]
    previous = ids[:, ANCHOR : ANCHOR + oracle.block_size]
    return (logits + model.markov_head.block_bias(prev_token_ids=previous, hidden_states=states))[
        0, :3
    ]


@torch.no_grad()
def check_speculators(folder):
    for name in SEPARATE:
        oracle = separate_head(name)
        theirs = oracle.spread(speculators_logits(oracle, oracle.save(folder / name)))
        ours = oracle.logits(TOKENS[: ANCHOR + 1], TOKENS[ANCHOR + 1 : ANCHOR + 3])
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
        print(f"speculators, {name}: equal")


def change_config(folder, **fields):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def check_gguf(folder, llama_cpp):
    cases = {}  # the oracle, the model and any separate head
    for family in MTP_FAMILIES:
        oracle, own = Mtp(family_model(family)), folder / family
        save_as_on_the_hub(own, family, oracle.target)
        oracle.add_to(own)
        change_config(own, num_nextn_predict_layers=1, mtp_num_hidden_layers=1)
        cases[family] = oracle, str(own / "F32.gguf"), None
    for name, (style, architecture) in CONVERTED.items():
        oracle = separate_head(name)
        model = save_model(folder / f"{name} target", oracle.target)
        head = oracle.save(folder / f"{name} head", style)
        change_config(head, architectures=[architecture], target_folder=model)
        cases[name] = oracle, model, f"{head}/F32.gguf"
    script = Path(__file__).with_name("gguf_convert.py")
    folders = [Path(head or model).parent for _, model, head in cases.values()]
    subprocess.run([sys.executable, script, llama_cpp, *folders], check=True)
    for name, (oracle, model, head) in cases.items():
        engine = drafting_engine(model, "cpu-float32", head)
        record, request = record_drafts(engine.runner), make_request(TOKENS, 8, 4.0)
        assert_drafts_match(record, [request], run(engine, request), oracle)
        print(f"GGUF, {name}: equal")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speculators", action="store_true", help="it must be installed")
    parser.add_argument("--gguf", type=Path, metavar="LLAMA_CPP", help="llama.cpp's source")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.gguf:
            check_gguf(Path(folder), args.gguf)
        if args.speculators:
            check_speculators(Path(folder))


if __name__ == "__main__":
    main()
