"""Compile the kernels at real shapes, without a GPU, and print the target, name and shared memory of each as JSON.

It is a program, because Triton either interprets or compiles for the whole life of a process. The launches are the
backend's own, on tensors that have shapes but no values, which also proves that none of them waits for a value.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from whimbrel.ops.cuda.kernels import attention, experts, norms, products, rotary, rows, sampling

HALF = torch.bfloat16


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


def packed(num_outputs, num_inputs, bits=0, num_matrices=1):
    height = num_matrices * num_outputs
    if not bits:
        return products.Packed(blank(height, num_inputs), None, 0, num_outputs)
    codes, ranges = blank(height, num_inputs * bits // 8, dtype=torch.uint8), blank(height, num_inputs // 32)
    return products.Packed(codes, ranges, bits, num_outputs)


def attend(num_rows, num_heads, num_kv_heads, head_dim, dtype=HALF):
    pages = rotary.Pages(*blank(2, 4096, num_kv_heads * head_dim, dtype=dtype), 32, head_dim)
    queries = blank(num_rows, num_heads * head_dim, dtype=dtype)
    attention.paged_attention(queries, pages, indices(128, 1), indices(num_rows, 3), 0.1, deterministic=False)
    return pages, queries


def launch_all():
    # Qwen3-30B-A3B
    hidden, turns = blank(8, 2048), floats(8, 256)
    rows.put_rows(rows.take_rows(blank(151936, 2048), indices(8, 1)), indices(8, 1), floats(8, 2048))
    norms.add_and_norm(hidden, hidden, floats(1, 2048), None, 1e-6, HALF)
    products.multiply(hidden, packed(5120, 2048), deterministic=True)
    products.multiply(hidden, packed(5120, 2048, bits=4), deterministic=False)
    products.multiply(blank(512, 2048), packed(5120, 2048, bits=8), deterministic=False)
    pages, queries = attend(8, 32, 4, 128)
    rotary.rotate(queries, turns, 64, floats(1, 128), 1e-6)
    rotary.write_kv(pages, blank(8, 512), indices(8, 1), blank(8, 512), turns, 64, floats(1, 128), 1e-6)
    choices = experts.route(blank(8, 128), 8, True)
    experts.experts(hidden, *choices, packed(1536, 2048, 0, 128), packed(2048, 768, 4, 128), "silu", False)
    sampling.choose(sampling.log_softmax(floats(8, 151936)), floats(8, 5))
    attend(512, 9, 3, 64)  # SmolLM2, in prefill
    attend(8, 16, 2, 512)  # Gemma 4's global layers
    # Llama 3.2 Vision's cross-attention
    rotary.write_kv(rotary.Pages(*blank(2, 4096, 1024), 32, 128), blank(8, 1024), indices(8, 1), blank(8, 1024))
    rows.take_rows(floats(6405, 1), indices(8, 1))
    # SigLIP
    patches = norms.norm(blank(1024, 1152), floats(1, 1152), floats(1, 1152), 1e-6, HALF)
    attention.attention(patches, patches, patches, indices(1024, 2), 72, 0.1, HALF)
    rows.finish(blank(1024, 4304), floats(1, 4304), "gelu_tanh")


if __name__ == "__main__":
    compiled, launch = [], triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        binary = launch(kernel, *args, warmup=True, **options)
        compiled.append([binary.metadata.target.arch, kernel.__name__, binary.metadata.shared])

    triton.JITFunction.run = compile_only
    for capability in sys.argv[1:]:
        triton.runtime.driver.set_active(AbsentDriver(int(capability)))
        launch_all()
    print(json.dumps(compiled))
