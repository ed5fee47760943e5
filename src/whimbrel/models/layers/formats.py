"""Decide the format that each weight matrix is computed in."""

from typing import Literal, TypeAlias, cast

from whimbrel.checkpoints.matrix import Matrix
from whimbrel.core.settings import EngineSettings
from whimbrel.ops.interface import Format

Role: TypeAlias = Literal["decoder", "values", "tower", "sensitive", "table"]
"""`values` is attention's value projection. `sensitive` layers are small and decide much, as a router does."""


def format_for(role: Role, settings: EngineSettings, *matrices: Matrix) -> Format:
    """For matrices that one op takes together."""
    # A lookup reads too little to gain from quantizing.
    if settings.quantization and role not in ("sensitive", "table"):
        # Weight for weight, rounding the values costs five times what the MLP's does, and there are few of them.
        return "int8" if role in ("values", "tower") else cast(Format, settings.quantization)
    if any(matrix.quantized for matrix in matrices) and settings.dtype != "float32":
        return "stored"
    if settings.dtype != "auto":
        return cast(Format, settings.dtype)
    stored_type = Matrix.stack(matrices).float_type
    if stored_type == "float16" or role == "sensitive":
        return cast(Format, stored_type)
    return "bfloat16"
