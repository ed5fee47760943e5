"""Which reader takes a weight of a quantized checkpoint. Its tensors decide, since any module may be left as floats."""

from whimbrel.checkpoints.configs.quantization import (
    AwqConfig,
    CompressedTensorsConfig,
    Fp8Config,
    GptqConfig,
    QuantizationConfig,
)
from whimbrel.checkpoints.encodings.awq_gptq import awq_matrix, gptq_matrix
from whimbrel.checkpoints.encodings.compressed_tensors import compressed_matrix
from whimbrel.checkpoints.encodings.fp4 import mxfp4_matrix, nvfp4_matrix
from whimbrel.checkpoints.encodings.fp8 import fp8_matrix
from whimbrel.checkpoints.encodings.grouped import Weight
from whimbrel.checkpoints.encodings.mlx import mlx_matrix
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.checkpoints.safetensors import FLOAT_TYPES, StoredTensors
from whimbrel.core.errors import StartupError

# For rounding inputs and the KV cache as a GPU's kernels do. Ours have their own ways.
ACTIVATION_SCALES = (
    *(f".{kind}_{part}" for kind in ("input", "output", "q", "k", "v", "kv") for part in ("scale", "zero_point")),
    *("_input_scale", "activation_scale", ".input_global_scale", ".input_scale_ub"),
)


def codes_name(tensors: StoredTensors, name: str) -> str | None:
    """The tensor that holds the codes of the weight `name`, if that is quantized."""
    for candidate in (name, f"{name}_packed", f"{name}_blocks", f"{name.removesuffix('.weight')}.qweight"):
        if candidate in tensors:
            return None if tensors.peek(candidate).dtype in FLOAT_TYPES else candidate
    return None


def quantized_matrix(weight: Weight, codes: str, config: QuantizationConfig) -> Matrix:
    method, dtype = config.quant_method, weight.tensors.peek(codes).dtype
    if isinstance(config, AwqConfig):
        return awq_matrix(weight, config)
    if isinstance(config, GptqConfig):
        return gptq_matrix(weight, config)
    if isinstance(config, CompressedTensorsConfig):
        return _of_compressed_tensors(weight, codes, config)
    if method == "mlx":
        return mlx_matrix(weight)
    if method == "mxfp4":
        return mxfp4_matrix(weight, codes, f"{weight.name}_scales")
    if method == "modelopt" and dtype == "U8":
        return nvfp4_matrix(weight, codes, f"{weight.name}_scale_2", divides=False)
    block = config.weight_block_size if isinstance(config, Fp8Config) else ()
    return fp8_matrix(weight, [block] if block else [])


def _of_compressed_tensors(weight: Weight, codes: str, config: CompressedTensorsConfig) -> Matrix:
    tensors, dtype = weight.tensors, weight.tensors.peek(codes).dtype
    if dtype in ("I8", "I32"):
        return compressed_matrix(weight, config)
    zeros = f"{weight.name}_zero_point"  # older releases store them even for floats
    if zeros in tensors and tensors.claim(zeros, (*FLOAT_TYPES, "F8_E4M3")).read().any():
        raise StartupError(f"{zeros} is not zero; FP8 and FP4 are supported only if they are symmetric.")
    if dtype != "U8":
        return fp8_matrix(weight, config.tiles)
    if f"{weight.name}_global_scale" in tensors:
        return nvfp4_matrix(weight, codes, f"{weight.name}_global_scale", divides=True)
    return mxfp4_matrix(weight, codes, f"{weight.name}_scale")
