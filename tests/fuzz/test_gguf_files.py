from tests.fuzz.gguf_files import fuzz
from tests.gguf.tiny import write_smallest


def test_a_damaged_file_loads_or_is_refused_by_name(tmp_path):
    outcomes = fuzz([write_smallest(tmp_path / "sound.gguf")], tmp_path, range(300))
    assert outcomes["loaded"] > 10 and outcomes["refused"] > 100
