"""Compile the kernels at real shapes, without a GPU, and print the name and shared memory of each as JSON.

It is a program, because Triton either interprets or compiles for the whole life of a process. The launches are the
backend's own, on tensors that have shapes but no values, which also proves that none of them waits for a value.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from whimbrel.checkpoints.encodings.blocks import FP4_LEVELS
from whimbrel.ops.cuda.kernels import (
    attention,
    codes,
    experts,
    norms,
    products,
    recurrent,
    rotary,
    rows,
    sampling,
    tiles,
)
from whimbrel.ops.cuda.kernels.codes import Coding
from whimbrel.ops.interface import SigmoidRouting

HALF = torch.bfloat16
STORED = [
    Coding(4, 32, torch.float32),  # Q4_K
    Coding(8, 16, torch.float32, False, 32),  # Q6_K
    Coding(4, 32, torch.bfloat16, False, levels=FP4_LEVELS),  # MXFP4
    Coding(8, 128, torch.float32, False, is_float8=True),  # FP8
]


class AbsentDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device):
        return 0


def blank(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape):
    return blank(*shape, dtype=torch.int32)


def floats(*shape):
    return blank(*shape, dtype=torch.float32)


def packed(num_outputs, num_inputs, coding=None, num_matrices=1):
    height = num_matrices * num_outputs
    if not coding:
        return codes.Packed(num_outputs, num_inputs, blank(height, num_inputs))
    values = blank(height, num_inputs * coding.bits // 8, dtype=torch.uint8)
    scales = blank(height, num_inputs // coding.group_size, dtype=coding.scale_type)
    return codes.Packed(num_outputs, num_inputs, values, scales, scales if coding.has_offsets else None, coding)


def loads(kernel):
    """One for each of the kernel's tiles."""
    own = tiles.TABLE.get(tiles.architecture(), {}).get(kernel) or tiles.TABLE["default"][kernel]
    return [int(load) for load in own]


def multiply_experts(load, coding, deterministic=False):
    hidden = blank(max(16 * load, 1), 2048)
    choices = experts.route(blank(len(hidden), 128), 8, True)
    gate_up, down = packed(1536, 2048, coding, 128), packed(2048, 768, coding, 128)
    experts.experts(hidden, *choices, [gate_up], down, "silu", deterministic)


def attend(num_rows, num_heads, num_kv_heads, head_dim, dtype=HALF, deterministic=False):
    pages = rotary.Pages(*blank(2, 4096, num_kv_heads * head_dim, dtype=dtype), 32, head_dim)
    queries = blank(num_rows, num_heads * head_dim, dtype=dtype)
    attention.paged_attention(queries, pages, indices(128, 1), indices(num_rows, 3), 0.1, deterministic)
    return pages, queries


def launch_each_kernel():
    # Qwen3-30B-A3B
    hidden, turns = blank(8, 2048), floats(8, 256)
    rows.put_rows(rows.take_rows(blank(151936, 2048), indices(8, 1)), indices(8, 1), floats(8, 2048))
    norms.add_and_norm(hidden, hidden, floats(1, 2048), None, 1e-6, HALF)
    products.multiply(hidden, packed(5120, 2048, Coding(4)), deterministic=False)
    codes.look_up(packed(151936, 2048, STORED[0]), indices(8, 1), HALF)
    pages, queries = attend(8, 32, 4, 128)
    rotary.rotate(queries, turns, 64, 0, floats(1, 128), 1e-6)
    rotary.write_kv(pages, blank(8, 512), indices(8, 1), blank(8, 512), turns, 64, 0, floats(1, 128), 1e-6)
    multiply_experts(16, None)
    experts.route_by_sigmoid(blank(8, 128), floats(1, 128), SigmoidRouting(6, True, 2.5, 8, 4))
    sampling.log_softmax(floats(8, 151936))
    for are_filtered in (False, True):
        sampling.choose(blank(8, 151936), floats(8, 7), indices(8, 1), are_filtered)
    rows.finish(blank(1024, 4304), floats(1, 4304), "gelu_tanh")
    # Qwen3.5-9B
    mixed = recurrent.convolve(blank(8, 8192), floats(4, 8192), None, "silu", floats(4, 3 * 8192), indices(8, 2))
    heads = mixed.split([2048, 2048, 4096], 1)
    recurrent.scan(*heads, blank(8, 32), blank(8, 32), floats(2, 32), 128, floats(4, 2**19), indices(8, 2))


def launch_each_variant():
    launch_each_kernel()
    for heads in [(16, 8), (32, 4)]:
        for num_rows in [*(min(load // heads[1], 512) for load in loads("decode_attention")), 8192]:
            attend(num_rows, *heads, 128)
    attend(8, 32, 4, 128, deterministic=True)
    for bits, coding in [(16, None), (8, Coding(8)), (4, Coding(4))]:
        for load in loads(f"experts_{bits}"):
            multiply_experts(load, coding)
        multiply_experts(1, coding, deterministic=True)
        products.multiply(blank(8, 2048), packed(5120, 2048, coding), deterministic=True)
    for coding in [Coding(8), Coding(4), *STORED]:
        for load in loads(f"product_{coding.bits}"):
            products.multiply(blank(load, 2048), packed(5120, 2048, coding), deterministic=False)
    for are_filtered in (False, True):  # after a penalty or a mask
        sampling.choose(floats(8, 151936), floats(8, 7), indices(8, 1), are_filtered)
    attend(8, 16, 8, 256)  # Gemma 4's sliding layers
    attend(2048, 16, 8, 256)
    attend(2048, 16, 2, 512)
    attend(512, 9, 3, 64)  # SmolLM2, in prefill
    attend(8, 16, 2, 512)  # Gemma 4's global layers
    # Llama 3.2 Vision's cross-attention
    rotary.write_kv(rotary.Pages(*blank(2, 4096, 1024), 32, 128), blank(8, 1024), indices(8, 1), blank(8, 1024))
    rows.take_rows(floats(6405, 1), indices(8, 1))
    # LFM2's convolution, and Nemotron-H's Mamba2
    recurrent.convolve(blank(8, 2048), floats(3, 2048), floats(1, 2048), None, floats(4, 4096), indices(8, 2))
    heads = floats(8, 1024), floats(8, 1024), floats(8, 4096)
    recurrent.scan(*heads, blank(8, 64), None, floats(3, 64), 128, floats(4, 2**19), indices(8, 2))
    # GLM-4.7-Flash
    latents = rotary.Pages(blank(4096, 576), None, 32, 576, 512)
    rotary.write_kv(latents, None, indices(8, 1), blank(8, 576))
    for num_rows in (8, 2048):
        attention.paged_attention(blank(num_rows, 20 * 576), latents, indices(128, 1), indices(num_rows, 3), 0.1, False)
    products.multiply_by_head(blank(8, 20 * 192), packed(512, 192, None, 20), 20, deterministic=False)
    # gpt-oss's sinks and clamped gate, Gemma 2's cap, and Phi-4-mini's partial RoPE
    pages = rotary.Pages(*blank(2, 4096, 512), 32, 64)
    attention.paged_attention(blank(8, 4096), pages, indices(128, 1), indices(8, 3), 0.1, False, floats(1, 64), 50.0)
    rows.finish(blank(32, 5760), floats(32, 5760), "quick_gelu", True, 7.0)
    rotary.rotate(blank(8, 3072), floats(8, 192), 48, 128)
    # SigLIP
    patches = norms.norm(blank(1024, 1152), floats(1, 1152), floats(1, 1152), 1e-6, HALF)
    attention.attention(patches, patches, patches, indices(1024, 2), 72, 0.1, HALF)


if __name__ == "__main__":
    compiled, launch = [], triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        binary = launch(kernel, *args, warmup=True, **options)
        compiled.append([kernel.__name__, binary.metadata.shared])

    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(AbsentDriver(int(sys.argv[1])))
    {"kernels": launch_each_kernel, "variants": launch_each_variant}[sys.argv[2]]()
    print(json.dumps(compiled))
