"""How a checkpoint's safetensors were quantized. Only what the tensors do not tell, and what has to be refused."""

from pathlib import Path
from typing import Literal

from msgspec import field

from whimbrel.checkpoints.configs.section import Count, Section, Values, read_section, renamed
from whimbrel.checkpoints.files import read_optional_json

# What older tools wrote beside config.json, with the method that each stands for.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


class QuantizationConfig(Section, frozen=True):
    quant_method: Literal["awq", "gptq", "compressed-tensors", "fp8", "fbgemm_fp8", "modelopt", "mxfp4", "mlx"] = "fp8"

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        """Tools write names in either case."""
        return {key: value.lower() if isinstance(value, str) else value for key, value in values.items()}


class AwqConfig(QuantizationConfig, frozen=True):
    bits: Literal[4] = 4
    group_size: int = 128  # -1 for a whole row
    version: Literal["gemm"] = "gemm"

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        return super().upgraded(renamed(values, bits="w_bit", group_size="q_group_size", version="format"))


class GptqConfig(QuantizationConfig, frozen=True):
    bits: Literal[2, 3, 4, 8] = 4
    group_size: int = 128  # -1 for a whole row
    sym: bool = True
    checkpoint_format: Literal["gptq", "gptq_v2"] = "gptq"
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: bool = False

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        return super().upgraded(renamed(values, checkpoint_format="format"))

    def check(self) -> None:
        self.require(not self.is_marlin_format, "is_marlin_format", "is not supported")


class Fp8Config(QuantizationConfig, frozen=True):
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[Count, ...] = ()

    def check(self) -> None:
        self.require(len(self.weight_block_size) in (0, 2), "weight_block_size", "must be two numbers")


class ModelOptConfig(QuantizationConfig, frozen=True):
    quant_algo: Literal["fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4", "mixed_precision"] = "fp8"

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        inner = values.get("quantization")
        return super().upgraded(values | inner if isinstance(inner, dict) else values)


class MlxConfig(QuantizationConfig, frozen=True):
    mode: Literal["affine"] = "affine"


class _WeightScheme(Section, frozen=True):
    num_bits: Literal[2, 3, 4, 5, 6, 7, 8, 16] = 8
    group_size: int | None = None
    block_structure: tuple[Count, ...] = ()

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        """Blocks were once written as "128x128"."""
        sides = str(values.get("block_structure")).split("x")
        return values | {"block_structure": [int(side) for side in sides]} if all(map(str.isdecimal, sides)) else values

    def check(self) -> None:
        self.require(len(self.block_structure) in (0, 2), "block_structure", "must be two numbers")


_Format = Literal[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
]


class _Group(Section, frozen=True):
    format: _Format = "dense"
    weights: _WeightScheme = _WeightScheme()


class _Sparsity(Section, frozen=True):
    format: Literal["dense"] = "dense"


class _Application(Section, frozen=True):
    """A rotation that is folded into the weights needs nothing at run time."""

    location: Literal["weight_input", "weight_output"] = "weight_input"


class _Transform(Section, frozen=True):
    apply: tuple[_Application, ...] = ()


class _Transforms(Section, frozen=True):
    config_groups: dict[str, _Transform] = field(default_factory=dict)


class CompressedTensorsConfig(QuantizationConfig, frozen=True):
    format: _Format = "dense"
    config_groups: dict[str, _Group] = field(default_factory=dict)
    sparsity_config: _Sparsity = _Sparsity()
    transform_config: _Transforms = _Transforms()

    @property
    def widths(self) -> list[int]:
        """The bits that a code may have."""
        return [group.weights.num_bits for group in self.config_groups.values() if group.weights.num_bits <= 8]

    @property
    def tiles(self) -> list[tuple[int, ...]]:
        """(outputs, inputs) of each kind of group or block that shares a scale."""
        schemes = [group.weights for group in self.config_groups.values()]
        return [scheme.block_structure or (1, max(scheme.group_size or 1, 1)) for scheme in schemes]


_CLASSES: dict[str, type[QuantizationConfig]] = {
    "awq": AwqConfig,
    "gptq": GptqConfig,
    "compressed-tensors": CompressedTensorsConfig,
    "fp8": Fp8Config,
    "fbgemm_fp8": Fp8Config,
    "modelopt": ModelOptConfig,
    "mlx": MlxConfig,
}


def read_quantization(folder: Path) -> QuantizationConfig | None:
    file = folder / "config.json"
    config = read_optional_json(file)
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    described = [
        (file, "mlx", config.get("quantization")),
        *((file, None, each.get("quantization_config")) for each in (config, text_config)),
        (file, "compressed-tensors", config.get("compression_config")),
        *((folder / name, method, read_optional_json(folder / name)) for name, method in _SIDE_FILES.items()),
    ]
    for source, method, values in described:
        if values and isinstance(values, dict):
            values = values | {"quant_method": values.get("quant_method") or method or _unnamed_method(values)}
            method = read_section(QuantizationConfig, values, source).quant_method
            return read_section(_CLASSES.get(method, QuantizationConfig), values, source)
    return None


def _unnamed_method(values: Values) -> str:
    if "quant_algo" in values:
        return "modelopt"
    return "bitsandbytes" if "load_in_8bit" in values else "mlx" if "group_size" in values else "unknown"
