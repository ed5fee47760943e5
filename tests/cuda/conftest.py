"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter.

They need no network, no web library and no C++ core.
"""

import os
import sys
from importlib.util import find_spec

import pytest

from whimbrel.ops.cuda import driver

HAS_GPU = driver.obstacle() is None

if not find_spec("triton"):
    collect_ignore_glob = ["test_[!d]*.py", "test_device.py"]  # all but test_driver.py
elif not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    if language := sys.modules.get("triton.language"):
        # torch has imported it for some other test, so its own functions were made for the compiler.
        import triton

        for module in (language, language.standard):
            for name, function in list(vars(module).items()):
                if isinstance(function, triton.JITFunction):
                    setattr(module, name, triton.jit(function.fn))


def pytest_configure(config):
    if os.environ.get("WHIMBREL_REQUIRE_GPU") and not HAS_GPU:
        raise pytest.UsageError(f"There is no GPU to check: {driver.obstacle()}.")
