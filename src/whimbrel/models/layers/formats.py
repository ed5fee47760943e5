"""Decide the format that each weight matrix is computed in."""

import re
from typing import Literal, TypeAlias, cast

from whimbrel.checkpoints.matrix import Matrix
from whimbrel.core.settings import EngineSettings
from whimbrel.ops.interface import Format

Role: TypeAlias = Literal["decoder", "values", "tower", "sensitive", "table"]
"""`values` is attention's value projection. `sensitive` layers are small and decide much, as a router does."""


_ATTENTION_OUTPUT = re.compile(r"\.(self_attn|attn|mixer)\.(o_proj|c_proj)\.weight|\.self_attn\.out_proj\.weight")
_MLP_OUTPUT = re.compile(r"\.(\d+)\.(mlp|feed_forward|shared_mlp)\.(down_proj|c_proj|w2|output_linear)\.weight")


def format_for(role: Role, settings: EngineSettings, *matrices: Matrix, num_layers: int = 0) -> Format:
    """For matrices that one op takes together, in a decoder of `num_layers`."""
    # A lookup reads too little to gain from quantizing.
    if settings.quantization and role not in ("sensitive", "table"):
        # Weight for weight, rounding the values costs five times what the MLP's does, and there are few of them.
        # Attention's output takes another 10 to 20% off the divergence of SmolLM2's three sizes and of Granite 3.1.
        is_delicate = (
            role in ("values", "tower")
            or _ATTENTION_OUTPUT.search(matrices[0].name)
            or _is_outer_mlp_output(matrices[0], num_layers)
        )
        return "int8" if is_delicate else cast(Format, settings.quantization)
    if any(matrix.quantized for matrix in matrices) and settings.dtype != "float32":
        return "stored"
    if settings.dtype != "auto":
        return cast(Format, settings.dtype)
    stored_type = Matrix.stack(matrices).float_type
    if stored_type == "float16" or role == "sensitive":
        return cast(Format, stored_type)
    return "bfloat16"


def _is_outer_mlp_output(matrix: Matrix, num_layers: int) -> bool:
    """The first and last tenth of the MLPs write, and later erase, the few activations that dwarf all others.

    On SmolLM2-1.7B their last matrices are 4% of the weights, and cause a third of int4's divergence.
    """
    num_outer = round(num_layers / 10)
    found = _MLP_OUTPUT.search(matrix.name)
    return bool(num_outer and found and not num_outer <= int(found[1]) < num_layers - num_outer)
