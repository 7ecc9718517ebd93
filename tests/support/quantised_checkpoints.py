"""Quantised copies of a tiny checkpoint, each with a float twin that holds the same values.

compressed-tensors writes and reads its own formats, and reads AWQ's. transformers reads MXFP4.
GPTQ is packed here, as AutoGPTQ lays it down.
"""

import json
import shutil

import torch
from compressed_tensors.compressors import BaseCompressor, unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

E4M3 = torch.float8_e4m3fn
GROUP = 32


def _words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def compressed(format, **fields):
    args = QuantizationArgs(**fields)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(format)

    def write(weight):
        if args.block_structure:
            high, wide = args.block_structure
            blocks = torch.nn.functional.max_pool2d(
                weight.abs()[None], (high, wide), ceil_mode=True
            )
            least, most = -blocks[0], blocks[0]
        elif args.strategy == "tensor":
            least, most = weight.aminmax()
        else:
            least, most = weight.unflatten(1, (-1, args.group_size or weight.shape[1])).aminmax(
                dim=2
            )
        state = {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(*weight.aminmax())
        scale, zero = calculate_qparams(least, most, args, state.get("weight_global_scale"))
        stored = compressor.compress(
            state | {"weight_scale": scale, "weight_zero_point": zero}, scheme
        )
        return stored, compressor.decompress(stored, scheme)["weight"]

    config = {"format": format, "config_groups": {"a": scheme.model_dump(mode="json")}}
    return write, config | {"quant_method": "compressed-tensors"}


def renamed(original, config, **names):
    """The same numbers, as another library stores them."""

    def write(weight):
        stored, values = original[0](weight)
        if "weight_global_scale" in stored:
            stored["weight_global_scale"] = 1 / stored["weight_global_scale"][0]
        return {names.get(name, name): tensor for name, tensor in stored.items()}, values

    return write, config


def awq(weight):
    outputs, inputs = weight.shape
    stored = {
        "qweight": _words(inputs, outputs // 8),
        "qzeros": _words(inputs // GROUP, outputs // 8),
        "scales": (torch.rand(inputs // GROUP, outputs) / 50).half(),
    }
    read = AutoAWQConverter(group_size=GROUP).process({f"x.{n}": t for n, t in stored.items()})
    codes = unpack_from_int32(read["x.weight_packed"], 4, weight.shape)
    zeros = unpack_from_int32(read["x.weight_zero_point"], 4, (outputs, inputs // GROUP), 0)
    zeros, scales = (x.float().repeat_interleave(GROUP, 1) for x in (zeros, read["x.weight_scale"]))
    return stored, (codes - zeros) * scales


def gptq(bits, group, act_order, format="gptq"):
    def pack(codes):
        by_word = codes.unflatten(0, (-1, 32 // bits))
        return sum(by_word[:, at] << (bits * at) for at in range(32 // bits)).int()

    def write(weight):
        outputs, inputs = weight.shape
        groups = (torch.randperm(inputs) if act_order else torch.arange(inputs)) // group
        codes = torch.randint(2**bits, (inputs, outputs))
        zeros = torch.randint(1, 2**bits, (int(groups.max()) + 1, outputs))
        scales = (torch.rand(zeros.shape) / 2**bits / 3).half()
        stored = {"qweight": pack(codes), "qzeros": pack(zeros.T - int(format == "gptq")).T}
        values = (codes - zeros[groups]) * scales[groups].float()
        return stored | {"scales": scales, "g_idx": groups.int()}, values.T

    fields = {"bits": bits, "group_size": group, "desc_act": act_order, "checkpoint_format": format}
    return write, fields | {"quant_method": "gptq"}


def _fp8(**fields):
    return compressed("float-quantized", num_bits=8, type="float", **fields)


_NVFP4 = compressed(
    "nvfp4-pack-quantized",
    num_bits=4,
    type="float",
    strategy="tensor_group",
    group_size=16,
    scale_dtype=E4M3,
    zp_dtype=E4M3,
)
FORMATS = {
    "W4A16": compressed("pack-quantized", num_bits=4, group_size=GROUP),
    "W4A16, zero points": compressed(
        "pack-quantized", num_bits=4, group_size=GROUP, symmetric=False
    ),
    "W8A16": compressed("pack-quantized", num_bits=8, strategy="channel"),
    "W8A8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "W8A8, zero points": compressed(
        "int-quantized", num_bits=8, strategy="channel", symmetric=False
    ),
    "FP8 by row": _fp8(strategy="channel"),
    "FP8 by tensor": renamed(_fp8(strategy="tensor"), {"quant_algo": "FP8"}),
    "FP8 by block": renamed(
        _fp8(strategy="block", block_structure=[64, 64]),
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
        weight_scale="weight_scale_inv",
    ),
    "NVFP4": _NVFP4,
    "NVFP4 of ModelOpt": renamed(
        _NVFP4,
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        weight_packed="weight",
        weight_global_scale="weight_scale_2",
    ),
    "AWQ": (awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}),
    "GPTQ with act-order": gptq(4, 64, act_order=True),
    "GPTQ v2, 8 bits": gptq(8, GROUP, act_order=False, format="gptq_v2"),
}


def _copies(source, folder, tensors, twins, config):
    for name, own in ("quantised", tensors), ("twin", twins):
        shutil.copytree(source, folder / name)
        own = {key: tensor.detach().contiguous().clone() for key, tensor in own.items()}
        save_file(own, folder / name / "model.safetensors", {"format": "pt"})
    file = folder / "quantised" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": config}))
    return folder / "quantised", folder / "twin"


def save_quantised(source, folder, format, leave=("embed_tokens", "k_proj", ".gate.")):
    """Every matrix but those to `leave`, so that a fused projection mixes types."""
    write, config = FORMATS[format]
    torch.manual_seed(0)
    twins = load_file(f"{source}/model.safetensors")
    tensors = dict(twins)
    for name, weight in tensors.copy().items():
        if weight.ndim == 2 and not any(part in name for part in leave):
            stored, values = write(tensors.pop(name))
            tensors |= {name.removesuffix("weight") + part: each for part, each in stored.items()}
            twins[name] = values.float()
    return _copies(source, folder, tensors, twins, config)


def save_mxfp4(source, folder):
    """gpt-oss's experts, which are [experts, inputs, outputs] until they are quantised."""
    torch.manual_seed(0)
    twins = load_file(f"{source}/model.safetensors")
    tensors = dict(twins)
    for name in [name for name, weight in twins.items() if weight.ndim == 3]:
        count, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        twins[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return _copies(source, folder, tensors, twins, {"quant_method": "mxfp4"})
