"""Which device a worker takes. These need neither Triton nor a GPU."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.ops import backends
from whimbrel.ops.backends import chosen_device, deal_gpus, step_tokens
from whimbrel.ops.cuda import driver


@pytest.fixture
def machine(monkeypatch):
    """Takes the major compute capability of each GPU, and puts a driver with those in place of the real one."""

    def install(*majors, missing=None, torch_has_cuda=True, has_compiler=True):
        def put(pointer, value):
            pointer.contents.value = value

        library = SimpleNamespace(
            cuInit=lambda flags: 0 if majors else 100,
            cuDeviceGetCount=lambda count: put(count, len(majors)),
            cuDeviceGet=put,
            cuDeviceTotalMem_v2=lambda total, device: put(total, 80 * 2**30),
            cuDeviceGetAttribute=lambda major, attribute, device: put(major, majors[device.value]),
        )
        monkeypatch.setattr(driver.ctypes, "CDLL", lambda name: library)
        monkeypatch.setattr(driver, "find_spec", lambda name: name != missing)
        monkeypatch.setattr(driver, "_torch_has_cuda", lambda: torch_has_cuda)
        monkeypatch.setattr(driver, "which", lambda name: has_compiler)
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        driver.generations.cache_clear()
        backends.warn_of_unused_gpu.cache_clear()

    yield install
    driver.generations.cache_clear()


def test_choosing_a_device_imports_no_torch():
    program = (
        "import sys; from whimbrel.ops import backends as b; "
        "b.chosen_device(b.EngineSettings()); b.driver._torch_has_cuda(); print({'torch', 'triton'} & set(sys.modules))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "set()\n"


def test_auto_takes_a_gpu_and_cpu_leaves_it(machine):
    machine(9)
    assert [chosen_device(EngineSettings(device=device)) for device in ("auto", "cpu")] == ["cuda", "cpu"]


@pytest.mark.parametrize(
    ("majors", "software", "cause"),
    [((), {}, "no GPU"), ((7,), {}, "8.0 or later"), ((8,), {"missing": "triton"}, "pip install triton"),
     ((8,), {"missing": "torch"}, "pip install torch triton"),
     ((8,), {"torch_has_cuda": False}, "torch has no CUDA"), ((8,), {"has_compiler": False}, "install gcc")],
)  # fmt: skip
def test_without_a_usable_gpu_auto_takes_the_cpu_and_cuda_says_why(machine, majors, software, cause):
    machine(*majors, **software)
    assert deal_gpus(EngineSettings(), 2) == [None, None]
    with pytest.raises(StartupError, match=cause):
        chosen_device(EngineSettings(device="cuda"))


def test_a_gpu_without_torch_is_mentioned_once(machine, caplog):
    machine(9, missing="torch")
    for _ in range(2):
        deal_gpus(EngineSettings(), 2)
    deal_gpus(EngineSettings(device="cpu"), 2)
    assert len(caplog.messages) == 1 and "pip install torch triton" in caplog.text


def test_the_reference_without_torch_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(backends, "find_spec", lambda name: None)
    with pytest.raises(StartupError, match="pip install torch"):
        backends.open_backend(EngineSettings(device="reference"))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, 8192), ({"max_gpu_memory": "24GiB"}, 2048), ({"max_gpu_memory": "8GiB"}, 512), ({"device": "cpu"}, 512),
     ({"max_num_batched_tokens": 100}, 100)],
)  # fmt: skip
def test_the_step_budget_suits_the_device(machine, settings, expected):
    machine(9)
    assert step_tokens(EngineSettings(**settings)) == expected


def test_each_rank_of_each_worker_gets_a_gpu_of_its_own(machine, monkeypatch):
    machine(8, 8, 8, 8)
    assert deal_gpus(EngineSettings(), 3) == ["0", "1", "2"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,2, 5,GPU-a")
    assert deal_gpus(EngineSettings(tensor_parallel_size=2), 2) == ["7,2", "5,GPU-a"]
    with pytest.raises(StartupError, match="need 6 GPUs, but 4"):
        deal_gpus(EngineSettings(tensor_parallel_size=2), 3)
