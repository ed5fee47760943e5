"""`Device` against a stand-in for torch.cuda that has its signatures. This checks order and arithmetic, and no more."""

import gc
from unittest.mock import MagicMock, create_autospec

import pytest
import torch

from whimbrel.core.errors import StartupError
from whimbrel.ops.cuda.device import Device

NAMES = """set_device mem_get_info get_device_capability set_per_process_memory_fraction synchronize empty_cache
memory_reserved max_memory_reserved reset_peak_memory_stats graph_pool_handle stream graph""".split()  # noqa: SIM905


@pytest.fixture
def cuda(monkeypatch):
    cuda = MagicMock()
    for name in NAMES:
        cuda.attach_mock(create_autospec(getattr(torch.cuda, name), return_value=MagicMock()), name)
    cuda.mem_get_info.return_value, cuda.get_device_capability.return_value = (700, 1000), (9, 0)
    cuda.memory_reserved.return_value, cuda.max_memory_reserved.return_value = 100, 130
    monkeypatch.setattr(torch, "cuda", cuda)
    return cuda


@pytest.mark.parametrize(("limit_bytes", "fraction", "free_bytes"), [(None, 1, 700), (500, 0.5, 400), (4000, 1, 700)])
def test_free_memory_is_within_the_limit_and_what_others_have_left(cuda, limit_bytes, fraction, free_bytes):
    gpu = Device(0, limit_bytes)
    assert (gpu.architecture, gpu.free_bytes(), gpu.peak_bytes(lambda: None)) == ("sm_90", free_bytes, 30)
    cuda.set_per_process_memory_fraction.assert_called_once_with(fraction)


def test_cublas_is_told_to_add_in_float32(cuda):
    Device(0, None)
    matmul = torch.backends.cuda.matmul
    assert not (matmul.allow_bf16_reduced_precision_reduction or matmul.allow_fp16_reduced_precision_reduction)


def test_a_capture_follows_a_trial_run_and_the_gpu_is_idle_around_each(cuda):
    gpu = Device(0, None)
    cuda.mock_calls.clear()
    gpu.capture(lambda: cuda.work(gc.isenabled()))
    steps = [name for name, _, _ in cuda.mock_calls if name in ("synchronize", "stream", "graph", "work")]
    assert steps == ["synchronize", "stream", "work", "synchronize", "graph", "work", "synchronize"]
    cuda.work.assert_called_with(False)
    assert gc.isenabled()


def test_a_gpu_that_torch_cannot_open_is_a_startup_error(cuda):
    cuda.set_device.side_effect = RuntimeError("The NVIDIA driver on your system is too old\nand more")
    with pytest.raises(StartupError, match=r"too old\); check `nvidia-smi`, or use --device cpu"):
        Device(0, None)
