"""AWQ and GPTQ. Both store a module transposed, as qweight, with scales and packed qzeros of [groups, outputs]."""

from dataclasses import replace

import numpy as np

from whimbrel.checkpoints.configs.quantization import AwqConfig, GptqConfig
from whimbrel.checkpoints.encodings.grouped import (
    Scales,
    Weight,
    input_order,
    integer_matrix,
    scale_type_of,
    unpack_codes,
)
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.checkpoints.safetensors import FLOAT_TYPES, StoredTensor
from whimbrel.core.errors import StartupError

_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of eight neighbouring outputs within their word


def awq_matrix(weight: Weight, config: AwqConfig) -> Matrix:
    """qweight is [inputs, outputs / 8]."""
    num_words = -(-weight.num_rows // 8)
    qweight = weight.tensors.claim(weight.sibling("qweight"), ("I32",), (weight.num_inputs, num_words))
    scales, num_groups = _scales(weight, config.group_size)
    qzeros = weight.tensors.claim(weight.sibling("qzeros"), ("I32",), (num_groups, num_words))
    return integer_matrix(
        weight, "AWQ", 4, lambda *rows: _awq_rows(qweight, *rows), scales, lambda *rows: _awq_rows(qzeros, *rows)
    )


def _awq_rows(tensor: StoredTensor, start: int, end: int) -> np.ndarray:
    words = tensor.columns(start // 8, -(-end // 8))
    codes = np.empty((len(words), 8, words.shape[1]), np.uint8)
    for output, shift in enumerate(_AWQ_SHIFTS):
        codes[:, output] = words >> shift & 15
    return codes.reshape(-1, words.shape[1])[start % 8 :][: end - start]


def gptq_matrix(weight: Weight, config: GptqConfig) -> Matrix:
    """qweight is [inputs * bits / 32, outputs]."""
    name, num_outputs = weight.sibling("qweight"), weight.num_rows
    qweight = weight.tensors.claim(name, ("I32",))
    if qweight.shape[1:] != (num_outputs,):
        raise weight.misfit(name)
    bits = weight.bits_in(name, qweight.shape[0], (config.bits, 4, 8, 3, 2))
    scales, num_groups = _scales(weight, config.group_size)
    qzeros = weight.tensors.claim(weight.sibling("qzeros"), ("I32",), (num_groups, -(-num_outputs * bits // 32)))
    order = input_order(weight, weight.sibling("g_idx"), scales.group_size)

    def zeros(start: int, end: int, num_groups: int = num_groups) -> np.ndarray:
        first = start // 32  # 32 outputs take `bits` words
        words = qzeros.rows(0, num_groups)[:, first * bits : -(-end // 32) * bits]
        return _gptq_zeros(words, bits, end - 32 * first, config)[:, start % 32 :].T

    middle = 2 ** (bits - 1)
    is_symmetric = config.sym and (zeros(0, num_outputs, num_groups=1) == middle).all()

    def codes(start: int, end: int) -> np.ndarray:
        if is_symmetric and (zeros(start, end) != middle).any():
            raise StartupError(f"{weight.sibling('qzeros')} has zero points, but the quantization config has sym true.")
        unpacked = unpack_codes(qweight.columns(start, end), bits, weight.num_inputs)
        return unpacked if order is None else unpacked.take(order, axis=1)

    matrix = integer_matrix(weight, "GPTQ", bits, codes, scales, None if is_symmetric else zeros)
    matrix = replace(matrix, name=f"{matrix.name}({config.checkpoint_format})")
    return matrix if order is None else matrix.meeting_inputs(order)


def _gptq_zeros(words: np.ndarray, bits: int, count: int, config: GptqConfig) -> np.ndarray:
    """The first format stores each less one. GPTQModel subtracts from whole words, so a 0 borrows from the next."""
    if config.checkpoint_format == "gptq_v2":
        return unpack_codes(words, bits, count)
    if bits == 3:
        return (unpack_codes(words, bits, count) + 1) & 7
    ones = np.uint32((2**32 - 1) // (2**bits - 1))
    return unpack_codes(words.view(np.uint32) + ones, bits, count)


def _scales(weight: Weight, usual_group_size: int) -> tuple[Scales, int]:
    """And the number of groups in a row."""
    name, num_inputs = weight.sibling("scales"), weight.num_inputs
    tensor = weight.tensors.claim(name, FLOAT_TYPES)
    if tensor.shape[1:] != (weight.num_rows,) or not tensor.shape[0]:
        raise weight.misfit(name)
    num_groups = tensor.shape[0]
    sizes = (usual_group_size, num_inputs // num_groups)
    group_size = next((size for size in sizes if size > 0 and -(-num_inputs // size) == num_groups), None)
    if group_size is None:
        raise weight.misfit(name)
    return Scales(tensor.columns, group_size, scale_type_of(tensor)), num_groups
