"""Recording, the checks at the core's boundary, and the check at start-up."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.ops.arrays import integers, matrix, normal
from tests.ops.factories import every_instruction_set
from whimbrel.core.errors import StartupError
from whimbrel.ops.cpu import native
from whimbrel.ops.cpu.backend import CpuOps
from whimbrel.ops.cpu.self_check import check_kernels
from whimbrel.ops.interface import SamplingRow


def block(ops, precision):
    weight = ops.load_linear(matrix(normal(48, 48)), precision)
    ops.finish_loading(None)
    gains, calls = ops.upload(normal(1, 48)), []

    def forward(x):
        calls.append(x)
        x = x + ops.linear(ops.rms_norm(x, gains, 1e-6), weight)
        shared = ops.layer_norm(x, gains, gains, 1e-6)
        turned = ops.rotate(ops.rms_norm(shared, gains, 1e-6), x, 12)
        return turned + ops.linear(shared, weight, gains, "silu") + ops.linear(gains, weight)

    return ops.record(forward), calls


@every_instruction_set
@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_one_recording_serves_any_number_of_rows_with_the_eager_bits(isa, precision):
    replayed, calls = block(CpuOps(2, instruction_set=isa), precision)
    eager, _ = block(CpuOps(2, eager=True, instruction_set=isa), precision)
    for rows in (3, 200, 0, 1):
        assert np.array_equal(replayed(normal(rows, 48)).array, eager(normal(rows, 48)).array)
    assert len(calls) == 1


@pytest.mark.parametrize("function", [torch.tanh, np.tanh, np.asarray, bool, lambda x: torch.ones(1) + x])
def test_a_raw_op_inside_a_recording_raises(function):
    with pytest.raises(TypeError):
        CpuOps(1).record(function)(normal(1, 4))


MISUSES = {
    "row to take": lambda ops, x, i, pages: ops.take_rows(x, i(2)),
    "row to replace": lambda ops, x, i, pages: ops.put_rows(x, i(0, -1), x),
    "shapes do not fit": lambda ops, x, i, pages: x + ops.split(x, [8, 8])[0],
    "columns": lambda ops, x, i, pages: ops.split(x, [8, 9]),
    "slot": lambda ops, x, i, pages: ops.write_kv(pages, x, x, i(0, 32)),
    "block id": lambda ops, x, i, pages: ops.paged_attention(x, pages, i(2), i((0, 0, 1), (0, 0, 1)), 1.0),
    "past its block table": lambda ops, x, i, pages: ops.paged_attention(x, pages, i(1), i((0, 0, 1), (0, 0, 17)), 1.0),
    "past the keys": lambda ops, x, i, pages: ops.attention(x, x, x, i((0, 1), (0, 3)), 16, 1.0),
    "row to sample": lambda ops, x, i, pages: ops.sample(x, [2], [SamplingRow(1, 0, 1, 0, 0.5)]),
    "to penalize": lambda ops, x, i, pages: ops.sample(
        x, [0], [SamplingRow(1, 0, 1, 0, 0.5, 2, np.array([16], np.int32))]
    ),
    "to score": lambda ops, x, i, pages: ops.score(x, [0], [16], 1),
}


@pytest.mark.parametrize("message", MISUSES)
def test_the_core_refuses_an_index_or_shape_that_is_out_of_range(message):
    ops = CpuOps(1)
    with pytest.raises(ValueError, match=message):
        MISUSES[message](
            ops, ops.upload(normal(2, 16)), lambda *rows: ops.upload(integers(rows)), ops.allocate_kv(2, 16, 1, 16)
        )


def test_the_type_stub_names_what_the_core_exports():
    stub = ast.parse(Path(native.__file__).with_name("_core.pyi").read_text())
    classes = {node.name: node for node in stub.body if isinstance(node, ast.ClassDef)}
    core = CpuOps(1).core
    assert {node.target.id for node in classes["Core"].body} == {name for name in dir(core) if name[0] != "_"}
    for name in classes.keys() - {"Core", "_Layout"}:
        methods = [node.name for node in classes[name].body if isinstance(node, ast.FunctionDef)]
        members = [node.targets[0].id for node in classes[name].body if isinstance(node, ast.Assign)]
        assert all(hasattr(getattr(core, name), each) for each in methods + members if each != "__getattr__")


@every_instruction_set
def test_the_self_check_passes_sound_kernels_and_names_a_faulty_one(isa):
    class Faulty(CpuOps):
        def rotate(self, x, rotation, pair_distance):
            return super().rotate(x, rotation, 1)

    check_kernels(CpuOps(1, instruction_set=isa))
    with pytest.raises(StartupError, match=f"{isa} kernels get RoPE wrong"):
        check_kernels(Faulty(1, instruction_set=isa))


def test_the_environment_can_force_a_lower_instruction_set_but_not_a_missing_one(monkeypatch):
    monkeypatch.setenv("WHIMBREL_ISA", "portable")
    assert CpuOps(1).instruction_set == "portable"
    monkeypatch.setenv("WHIMBREL_ISA", "mmx")
    with pytest.raises(StartupError, match=r"runs only .*portable"):
        CpuOps(1)
