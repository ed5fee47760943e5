"""The tests of this folder on the AVX-512 and VNNI cores, built with SIMDe so that any CPU with AVX2 runs them."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from whimbrel.ops.cpu.native import load_core, runnable_instruction_sets

pytestmark = pytest.mark.slow
HERE, ROOT = Path(__file__).parent, Path(__file__).parents[2]
SETS = ["avx512_bf16", "avx512bw", "avx_vnni"]  # "avx512" has no code that the first two lack
INSTRUCTION = re.compile(r'asm\([A-Z_ ]*"(\w+) [^"]*" : "\+."\((\w+)\) : (.*)\);')


def as_call(match):
    name, result, operands = match.groups()
    return f"{result} = emulated::{name}({', '.join([result, *re.findall(r'[(](.+?)[)]', operands)])});"


def build(folder, name):
    """A copy of the package under `folder`/src, in which this set needs only AVX2."""
    for part in ("csrc", "src"):
        shutil.copytree(ROOT / part, folder / part)
    shutil.copy(ROOT / "CMakeLists.txt", folder)
    simd = folder / "csrc/simd"
    shutil.copy(HERE / "emulated/intrinsics.h", simd)
    for path in (simd / "avx2.h", simd / "avx512.h", simd / "dot_vnni.h"):
        text = INSTRUCTION.sub(as_call, path.read_text()).replace("<immintrin.h>", '"simd/intrinsics.h"')
        path.write_text(re.sub(r'asm\("" .*', "", text))
    (simd / "dot_bf16.h").write_text((simd / "dot_vnni.h").read_text().replace("#ifdef __AVX512BF16__", "#if 1"))
    table = folder / "src/whimbrel/ops/cpu/instruction_sets.json"
    rows = json.loads(table.read_text())
    (row,) = (row for row in rows if row["name"] == name)
    row.update(dot="bf16" if "bf16" in row["needs"] else row["dot"], needs="avx2 fma f16c")
    table.write_text(json.dumps(rows))
    options = [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dnanobind_DIR={sysconfig.get_path('purelib')}/nanobind/cmake",
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -w",
        f"-DCMAKE_INSTALL_PREFIX={folder}/src",
    ]
    environment = os.environ | {"WHIMBREL_INSTRUCTION_SETS": name}
    subprocess.run(
        ["cmake", "-G", "Ninja", "-S", folder, "-B", folder / "build", *options], env=environment, check=True
    )
    subprocess.run(["ninja", "-C", folder / "build", "install"], env=environment, check=True)


@pytest.mark.parametrize("name", SETS)
def test_an_emulated_set_passes_the_tests_of_the_ops(tmp_path, name):
    if "avx2" not in runnable_instruction_sets() or not Path("/usr/include/simde").exists():
        pytest.skip("this takes AVX2 and libsimde-dev")
    build(tmp_path, name)
    shutil.copy(load_core("portable").__file__, tmp_path / "src/whimbrel/ops/cpu")  # some tests compare with it
    # -S keeps an editable install's finder from taking the place of the copy.
    path = os.pathsep.join([str(tmp_path / "src"), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", "-m", "pytest", "-q", "-m", "not slow", HERE]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path, "WHIMBREL_ISA": name}, cwd=ROOT, check=True)
