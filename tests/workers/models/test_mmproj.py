"""A tower from an `mmproj` file gives the features of the safetensors that it was made from."""

import re
from types import SimpleNamespace

import gguf
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from prefixserve import LLM, SamplingParams
from prefixserve.workers.common.protocol.requests import Media
from prefixserve.workers.models.checkpoint import Checkpoint, GgufCheckpoint, ModelError
from prefixserve.workers.models.checkpoint.gguf.file import GgufFile, GgufSplit
from prefixserve.workers.models.checkpoint.gguf.projector import projector_beside
from prefixserve.workers.models.vision.loading import load_tower
from support.backends import backend
from support.checkpoints import random_model
from support.gguf_files import GgufContent
from support.gguf_samples import sample
from support.images import encoded, noise
from support.vision_families import vision_family

NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 3)
KEYS = {  # each family's projector type, and its keys under `clip.vision.`
    "qwen2_5_vl": ("qwen2.5vl_merger", {"n_wa_pattern": 2, "window_size": 16}),
    "gemma3": ("gemma3", {"image_size": 40, "projector.scale_factor": 2}),
    "gemma4_unified": ("gemma4uv", {}),
    "mistral3": ("pixtral", {"image_size": 48, "spatial_merge_size": 2}),
}
SIZES = {"embedding_length": 32, "block_count": 2, "attention.head_count": 2, "patch_size": 4}
SIZES |= {"projection_dim": 64, "attention.layer_norm_epsilon": 1e-6}
UNIFIED_NAMES = {
    r"model\.vision_embedder": "v",
    r"model\.embed_vision\.embedding_projection": "mm.input_projection",
    "patch_dense": "patch_embd",
    "patch_ln": "patch_norm.",
    "pos_norm": "patch_norm.3",
    "pos_embedding": "position_embd.weight",
}


def renamed(name, patterns):
    for pattern, stored in patterns.items():
        name = re.sub(pattern, stored, name)
    return name


def converted(family, name, tensor):
    """Yield what llama.cpp's converter stores for a tensor, under the `gguf` library's names."""
    name = name.replace("projection_weight", "projection.weight")
    if family == "gemma3":
        name = re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)
    if family == "gemma4_unified":  # which the library does not know yet
        if "pos_embedding" in name:
            tensor = tensor.permute(1, 0, 2)
        elif "patch_ln1" in name or "patch_dense.weight" in name:  # channels first
            tensor = torch.cat([tensor[..., channel::3] for channel in range(3)], -1)
        yield renamed(name, UNIFIED_NAMES), tensor
        return
    if ".qkv." in name:
        for part, rows in zip("qkv", tensor.chunk(3), strict=True):
            yield from converted(family, name.replace("qkv", part), rows)
        return
    stored = NAMES.get_name(name, (".weight", ".bias"))
    if tensor.ndim == 5:
        yield from ((stored, tensor[:, :, 0]), (f"{stored}.1", tensor[:, :, 1]))
    elif family == "mistral3" and re.search("[qk]_proj", name):
        yield stored, tensor.view(2, 2, -1, 32).transpose(1, 2).reshape(32, 32)
    else:
        yield stored, tensor + 1 if "soft_emb_norm" in name else tensor


def projector_of(family, folder):
    kind, keys = KEYS[family]
    pixels = vision_family(family).pixels
    keys = SIZES | keys | {"image_mean": [*pixels.image_mean], "image_std": [*pixels.image_std]}
    metadata = {"general.architecture": "clip", "clip.projector_type": kind}
    tensors = {
        stored: (part.numpy(), Type.F32)
        for name, tensor in load_file(folder / "model.safetensors").items()
        if re.search(r"^visual|vision_tower|modal_projector|vision_embedder|embed_vision", name)
        for stored, part in converted(family, name, tensor)
    }
    return GgufContent(metadata | {f"clip.vision.{k}": v for k, v in keys.items()}, tensors)


def opened(path):
    return GgufFile([GgufSplit.at(path)])


def beside(original, projector):
    """A GGUF checkpoint that has the original's decoder and tokenizer, and this projector."""
    text = original.config.text_config
    file = SimpleNamespace(
        name="tiny.gguf",
        architecture="any",
        require=lambda _: [*text.rope_parameters["mrope_section"], 0],
    )
    checkpoint = GgufCheckpoint("tiny", original.folder, file=file, projector=opened(projector))
    vars(checkpoint).update(config=text, tokenizer=original.tokenizer)
    return checkpoint


def features(checkpoint):
    tower = load_tower(checkpoint, backend("cpu-float32"))
    [tile] = tower.tiles(Media(b"", 0, 15, encoded(noise()), grid=(3, 5)))
    return tower(tile)


@pytest.mark.parametrize("family", KEYS)
def test_the_converters_changes_are_undone(family, tmp_path):
    original = Checkpoint.open(vision_family(family).save(tmp_path))
    projector_of(family, tmp_path).write(path := tmp_path / "mmproj.gguf")
    found = features(beside(original, path))
    torch.testing.assert_close(found, features(original), atol=1e-4, rtol=1e-4)


def test_a_projector_of_another_width_or_type_is_named(tmp_path):
    original = Checkpoint.open(vision_family("gemma3").save(tmp_path))
    content, path = projector_of("gemma3", tmp_path), tmp_path / "mmproj.gguf"
    content.changed({"clip.vision.projection_dim": 96}).write(path)
    with pytest.raises(ModelError, match=r"does not fit .* 96 values, not 64"):
        beside(original, path).vision  # noqa: B018
    content.changed({"clip.projector_type": "ldp"}).write(path)
    assert "projector type 'ldp'" in beside(original, path).vision.reason


def test_only_a_projector_of_the_models_own_name_is_taken_from_its_folder(tmp_path):
    def write(file, architecture, name):
        metadata = {"general.architecture": architecture, "general.name": name}
        GgufContent(metadata, {}).write(tmp_path / file)

    def found():
        projector = projector_beside(tmp_path / "a.gguf", opened(tmp_path / "a.gguf"))
        return projector and projector.name.rpartition("/")[2]

    write("a.gguf", "llama", "Model A")
    write("mmproj-b-f16.gguf", "clip", "Model B")
    (tmp_path / "mmproj-bf16.gguf").write_bytes(b"half a download")
    assert found() is None
    write("mmproj-Q8_0.gguf", "clip", "model-a")
    write("mmproj-f16.gguf", "clip", "model-a")
    assert found() == "mmproj-f16.gguf"
    write("mmproj-a.gguf", "clip", "Renamed")
    assert found() == "mmproj-a.gguf"


# How llama.cpp's converter for LLaVA renames tensors. It swaps the MLP's two names.
LLAVA_NAMES = {
    r"vision_tower\.(vision_model\.)?(embeddings\.)?": "v.",
    r"multi_modal_projector\.linear_1": "mm.0",
    r"multi_modal_projector\.linear_2": "mm.2",
    r"encoder\.layers": "blk",
    r"self_attn\.(\w+)_proj": r"attn_\1",
    r"laye?r_?norm": "ln",
    r"mlp\.fc1": "ffn_down",
    r"mlp\.fc2": "ffn_up",
    r"embedding": "embd",
}


def save_llava(folder, chat_template):
    """Write a LLaVA 1.5 as its published GGUF files are, and return it as transformers has it.

    The vocabulary has no image token, and the projector has neither a type nor the last layer.
    """
    keys = {"tokenizer.chat_template": chat_template, "tokenizer.ggml.unknown_token_id": 0}
    path = sample().changed(keys).write(folder / "llava-F32.gguf")
    decoder = transformers.AutoModelForCausalLM.from_pretrained(folder, gguf_file="llava-F32.gguf")
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    tower |= {"num_hidden_layers": 3, "image_size": 16, "patch_size": 4, "initializer_factor": 3.0}
    config = transformers.LlavaConfig(
        vision_config=tower, text_config=Checkpoint.open(path).config, image_token_index=0
    )
    model = random_model(config, auto=transformers.AutoModelForImageTextToText).eval()
    model.model.language_model.load_state_dict(decoder.model.state_dict())
    model.lm_head.load_state_dict(decoder.lm_head.state_dict())
    tensors = {}
    for name, tensor in model.model.state_dict().items():
        if not re.search(r"language_model|post_layernorm|layers\.2\.", name):
            tensors[renamed(name, LLAVA_NAMES)] = tensor.numpy(), Type.F32
    pixels = vision_family("llava").pixels
    keys = SIZES | {"image_size": 16, "projection_dim": 768, "attention.layer_norm_epsilon": 1e-5}
    keys |= {"image_mean": [*pixels.image_mean], "image_std": [*pixels.image_std]}
    metadata = {"general.architecture": "clip", "clip.has_llava_projector": True}
    metadata |= {f"clip.vision.{key}": value for key, value in keys.items()}
    GgufContent(metadata, tensors).write(folder / "mmproj-model-f32.gguf")
    return model


@pytest.mark.parametrize(
    ("chat_template", "text"),
    [
        (None, "<|im_start|>USER: <|endoftext|>\nWhat? ASSISTANT:"),
        ("{% for m in messages %}[{{ m.content + ']' }}{% endfor %}", "[<|endoftext|>\nWhat?]"),
    ],
    ids=["no template", "a template for text"],
)
def test_llava_from_the_hub_sees_as_in_transformers(chat_template, text, hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    model = save_llava(folder, chat_template)
    hub.push("owner/llava", folder, {"mmproj-model-Q8_0.gguf": b"a float one is preferred"})
    assert Checkpoint.open("owner/llava:F32", weights=False).vision.family == "llava"
    assert not hub.downloads

    picture = noise(size=(41, 23))
    parts = [{"type": "image_pil", "image_pil": picture}, {"type": "text", "text": "What?"}]
    with LLM("owner/llava:F32", threads=1, kv_cache_gb=0.01, max_step_tokens=64) as llm:
        params = SamplingParams(max_tokens=1, logprobs=0, temperature=0)
        [result] = llm.chat([{"role": "user", "content": parts}], params, use_tqdm=False)
        expanded = text.replace("<|endoftext|>", "<|endoftext|>" * 16)
        prompt = llm.get_tokenizer().encode(expanded, add_special_tokens=False)
    assert list(result.prompt_token_ids) == prompt
    pixels = vision_family("llava").pixels(picture, return_tensors="pt")
    with torch.no_grad():
        best = model(torch.tensor([prompt]), **pixels).logits[0, -1].log_softmax(-1).max(-1)
    [answer] = result.outputs
    assert list(answer.token_ids) == [best.indices]
    assert answer.cumulative_logprob == pytest.approx(best.values.item(), abs=1e-3)


def test_llavas_other_projectors_are_named(tmp_path):
    save_llava(tmp_path, None)
    content = GgufContent.read(tmp_path / "mmproj-model-f32.gguf")
    for tensor, kind in (("model.image_newline", "LLaVA 1.6"), ("mm.3.weight", "mlp_norm")):
        changed = content.changed(tensors={tensor: content.tensors["mm.2.bias"]})
        changed.write(tmp_path / "mmproj-llava-F32.gguf")
        assert kind in Checkpoint.open(str(tmp_path / "llava-F32.gguf")).vision.reason
