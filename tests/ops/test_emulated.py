"""Instruction sets that this CPU may lack, held to the portable one: Arm's under qemu, AMX with its tiles in C++."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
HERE, CSRC = Path(__file__).parent / "emulated", Path(__file__).parents[2] / "csrc"
SOURCES = [
    "matmul/*.cpp",
    "formats/grouped.cpp",
    "runtime/*.cpp",
    "ops/linear.cpp",
    "ops/attention.cpp",
    "ops/kv_*.cpp",
]
ARM = "aarch64-linux-gnu-g++", "-march=armv8.2-a+dotprod+i8mm"
QEMU = "qemu-aarch64", "-cpu", "max"


def results(folder, compiler, width, dot, matrix, runner=()):
    files = [*(file for pattern in SOURCES for file in sorted(CSRC.glob(pattern))), HERE / "main.cpp"]
    headers = {"WIDTH": width, "DOT": f"dot_{dot}", "MATRIX": f"matrix_{matrix}"}
    flags = ["-std=c++20", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-static", f"-I{HERE}", f"-I{CSRC}"]
    flags += [f'-DWHIMBREL_{key}="simd/{name}.h"' for key, name in headers.items()]
    flags += ["-Wl,--unresolved-symbols=ignore-all"]  # of ops that these cases never call
    subprocess.run([*compiler, *flags, *files, "-o", folder / "main"], check=True)
    lines = subprocess.run([*runner, folder / "main"], check=True, stdout=subprocess.PIPE, text=True).stdout
    return {line.split()[0]: np.array(line.split()[1:], float) for line in lines.splitlines()}


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    return results(tmp_path_factory.mktemp("portable"), ["g++"], "portable", "portable", "none")


@pytest.mark.parametrize(
    "build",
    [(ARM, "neon", "sdot", "i8mm", QEMU), (["g++"], "portable", "portable", "amx", ())],
    ids=["neon and i8mm", "amx"],
)
def test_an_emulated_set_gives_the_portable_results_and_the_same_bits_for_any_rows(portable, tmp_path, build):
    for program in (*build[0][:1], *build[-1][:1]):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    got = results(tmp_path, *build)
    assert got.keys() == portable.keys() and len(got) == 13
    for name, expected in portable.items():
        assert np.linalg.norm(got[name] - expected) < 1e-4 * np.linalg.norm(expected), name
