"""Follow docs/adding-a-model.md: put each of its files in place, and run its tests."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

from whimbrel.checkpoints import families

PAGE = Path(__file__).parents[2] / "docs" / "adding-a-model.md"


@pytest.mark.parametrize("family", ["arcee", "llava"])
def test_the_pages_family_matches_transformers(monkeypatch, tmp_path, family):
    for path, code in re.findall(r"```python\n# (\S+)\.py.*?\n(.*?)```", PAGE.read_text(), re.DOTALL):
        name = path.removeprefix("src/").replace("/", ".")
        if name == families.__name__:
            for model_type, row in eval(f"{{{code}}}", vars(families)).items():
                monkeypatch.setitem(families.FAMILIES, model_type, row)
        elif name.endswith(family):
            monkeypatch.setitem(sys.modules, name, ModuleType(name))
            exec(compile(code, f"{path}.py", "exec"), vars(sys.modules[name]))
    getattr(sys.modules[f"tests.models.test_{family}"], f"test_{family}_matches_transformers")(tmp_path)
