"""Quantize one weight as each tool does. A quantizer gives the module's tensors, and their values in float32.

compressed-tensors and transformers write their own formats here, and compressed-tensors reads AWQ and ModelOpt's.
GPTQ's and mlx's packages are too heavy for the suite, so their layouts are written out.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert import AutoAWQConverter, ModelOptNvfp4Converter
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


class Quantizer(NamedTuple):
    config: dict
    quantize: Callable


def _scheme(preset, **changes):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    return scheme


def _compress(scheme, form, weight):
    args, (rows, columns) = scheme.weights, weight.shape
    whole = {"tensor": (rows, columns), "channel": (1, columns)}
    height, width = args.block_structure or whole.get(args.strategy) or (1, args.group_size)
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    tiles = padded.reshape(-1, height, padded.shape[1] // width, width)
    low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
    state = {"weight": weight}
    if args.strategy == "tensor":
        low, high = low.ravel(), high.ravel()
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, state["weight_zero_point"] = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    state["weight_scale"] = scale.bfloat16()
    return BaseCompressor.get_value_from_registry(form).compress(state, scheme)


def _decompress(scheme, form, tensors):
    """The package would round to 16 bits."""
    scale = tensors["weight_scale"]
    if "fp4" in form:
        packed = tensors["weight_packed"]
        levels = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
        scale = 2.0 ** (scale.float() - 127) if "mx" in form else scale.float()
        return dequantize(levels, scale, args=scheme.weights, global_scale=tensors.get("weight_global_scale"))
    tensors = tensors | {"weight_scale": scale if "mx" in form else scale.float()}
    return BaseCompressor.get_value_from_registry(form).decompress(tensors, scheme)["weight"].float()


def compressed(preset, form, **changes):
    scheme = _scheme(preset, **changes)

    def quantize(weight):
        tensors = _compress(scheme, form, weight)
        return tensors | {"input_scale": torch.ones(1)}, _decompress(scheme, form, tensors)

    return Quantizer(QuantizationConfig(config_groups={"group_0": scheme}, format=form).model_dump(), quantize)


def _shuffle(weight):
    return torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(weight.shape[1]))


def with_group_indices(quantizer, group_size):
    """Act-order, as compressed-tensors stored it before it came to reorder nothing."""
    scheme = _scheme("W4A16", group_size=group_size)

    def quantize(weight):
        order = _shuffle(weight)
        tensors, places = _compress(scheme, "pack-quantized", weight[:, order]), order.argsort()
        values = _decompress(scheme, "pack-quantized", tensors)[:, places]
        codes = unpack_from_int32(tensors["weight_packed"], 4, weight.shape)[:, places]
        return tensors | {
            "weight_packed": pack_to_int32(codes, 4),
            "weight_g_idx": (places // group_size).int(),
        }, values

    return Quantizer(quantizer.config, quantize)


def packed_words(codes, bits):
    """Along each row, from the lowest bit of a word up."""
    stream = codes.numpy().astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8) & 1
    return torch.from_numpy(np.packbits(stream.reshape(len(codes), -1), axis=1, bitorder="little").view("<i4"))


def rounded(weight, bits, groups, is_symmetric=False):
    """Codes, zeros and float16 scales. `groups` has the group of each input."""
    top = 2**bits - 1
    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([bound(each, 1) for each in members], 1) for bound in (torch.amin, torch.amax))
    if is_symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if is_symmetric else (-low / scales).round().clamp(1, top)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return codes, zeros, scales


def _gptq(config, weight):
    bits, width = config["bits"], weight.shape[1]
    places = _shuffle(weight) if config["desc_act"] else torch.arange(width)
    groups = places // (width if config["group_size"] == -1 else config["group_size"])
    codes, zeros, scales = rounded(weight, bits, groups, config["sym"])
    stored_zeros = zeros if config.get("checkpoint_format") == "gptq_v2" else zeros - 1
    tensors = {"qweight": packed_words(codes, bits).T, "qzeros": packed_words(stored_zeros.T, bits), "scales": scales.T}
    tensors |= {"g_idx": groups.int(), "bias": torch.zeros(len(weight)).half()}
    return tensors, (codes - zeros[:, groups]) * scales[:, groups]


def gptq(**changes):
    config = dict(quant_method="gptq", bits=4, group_size=64, sym=True, desc_act=False) | changes
    return Quantizer(config, partial(_gptq, config))


def _awq(weight):
    def packed(codes):
        return packed_words(codes.T.reshape(-1, 4, 2).mT.reshape(codes.shape[1], -1), 4)

    codes, zeros, scales = rounded(weight, 4, torch.arange(weight.shape[1]) // 64)
    tensors = {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.T}
    converted = AutoAWQConverter(group_size=64).process({f"m.{part}": each for part, each in tensors.items()})
    converted = {name.removeprefix("m."): each for name, each in converted.items()}
    values = _decompress(_scheme("W4A16_ASYM", group_size=64), "pack-quantized", converted)
    assert (values - weight).abs().max() < 2 * scales.max()  # so the order above is the converter's
    return tensors, values


def _block_fp8(config, weight):
    quantizer = SimpleNamespace(quantization_config=config)
    tensors = Fp8Quantize(quantizer).convert({"m.weight": weight})
    tensors = {name.removeprefix("m."): each for name, each in tensors.items()}
    return tensors, Fp8Dequantize(quantizer).convert(tensors)["weight"]


def block_fp8(*block):
    config = FineGrainedFP8Config(weight_block_size=block)
    return Quantizer(config.to_dict(), partial(_block_fp8, config))


def _modelopt_nvfp4(weight):
    scheme = _scheme("NVFP4")
    own = _compress(scheme, "nvfp4-pack-quantized", weight)
    tensors = {"weight": own["weight_packed"], "weight_scale": own["weight_scale"], "input_scale": torch.ones(())}
    tensors["weight_scale_2"] = 1 / own["weight_global_scale"][0]
    converted = ModelOptNvfp4Converter(targets=["m"]).process({f"m.{part}": each for part, each in tensors.items()})
    converted = {name.removeprefix("m."): each for name, each in converted.items()}
    return tensors, _decompress(scheme, "nvfp4-pack-quantized", converted)


def _mxfp4_blocks(weight):
    """As gpt-oss has its experts."""
    own = _compress(_scheme("MXFP4"), "mxfp4-pack-quantized", weight)
    blocks, scales = own["weight_packed"].reshape(len(weight), -1, 16), own["weight_scale"]
    values = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)[0].T
    return {"weight_blocks": blocks, "weight_scales": scales}, values


def _mlx(bits, weight):
    groups = torch.arange(weight.shape[1]) // 64
    codes, zeros, scales = rounded(weight, bits, groups)
    biases = (-zeros * scales).half()
    tensors = {"weight": packed_words(codes, bits).view(torch.uint32), "scales": scales, "biases": biases}
    return tensors, codes * scales[:, groups] + biases[:, groups]


_FLOAT = "float-quantized"
QUANTIZERS = {
    "AWQ": Quantizer(dict(quant_method="awq", bits=4, group_size=64, zero_point=True, version="GEMM"), _awq),
    "GPTQ": gptq(),
    "GPTQ, act-order with zeros and a short last group": gptq(desc_act=True, sym=False, group_size=128),
    "GPTQ, 8 bits by row": gptq(bits=8, group_size=-1, desc_act=True),
    "GPTQ, 8 bits in the second format": gptq(bits=8, sym=False, checkpoint_format="gptq_v2"),
    "GPTQ, 3 bits": gptq(bits=3, sym=False, group_size=32),
    "GPTQ, 2 bits": gptq(bits=2, group_size=16),
    "W4A16": compressed("W4A16", "pack-quantized", group_size=64),
    "W4A16 with zeros": compressed("W4A16_ASYM", "pack-quantized", group_size=32),
    "W4A16, act-order": with_group_indices(compressed("W4A16", "pack-quantized", group_size=64), 64),
    "W6A16 with zeros": compressed("W6A16", "pack-quantized", group_size=64, symmetric=False),
    "W8A16": compressed("W8A16", "pack-quantized", strategy="channel", group_size=None),
    "W8A8": compressed("W8A8", "int-quantized"),
    "W8A8 with zeros": compressed("W8A8", "int-quantized", symmetric=False),
    "FP8 by tensor": compressed("FP8", _FLOAT),
    "FP8 by row": compressed("FP8_DYNAMIC", _FLOAT),
    "FP8 in blocks that do not divide": compressed("FP8_BLOCK", _FLOAT),
    "FP8 in transformers' blocks": block_fp8(32, 64),
    "MXFP8": compressed("MXFP8", "mxfp8-quantized"),
    "MXFP4": compressed("MXFP4", "mxfp4-pack-quantized"),
    "MXFP4 in blocks": Quantizer(dict(quant_method="mxfp4"), _mxfp4_blocks),
    "NVFP4": compressed("NVFP4", "nvfp4-pack-quantized"),
    "NVFP4 of ModelOpt": Quantizer(dict(quant_method="modelopt", quant_algo="NVFP4"), _modelopt_nvfp4),
    **{f"mlx, {bits} bits": Quantizer(dict(bits=bits, group_size=64), partial(_mlx, bits)) for bits in (4, 6, 8)},
}
