"""Published templates, as llama.cpp's source keeps them, put media where transformers' processors do."""

import shutil

import pytest

from tests.gguf.llama_cpp import SOURCE, needs_source
from tests.models.adapters import small_checkpoint
from tests.models.image_families import QUESTION, noise, prepare, reference_inputs
from tests.models.test_qwen2_vl import frames_of, video
from tests.models.test_qwen3_vl import sampling

pytestmark = [needs_source, pytest.mark.slow]

TEMPLATES = {
    "qwen3_5_vision": "Qwen3.5-4B",
    "mistral3": "Mistral-Small-3.2-24B-Instruct-2506",
    "ministral3_vision": "mistralai-Ministral-3-14B-Reasoning-2512",
}


def with_template(tmp_path_factory, name):
    folder = shutil.copytree(small_checkpoint(tmp_path_factory, name), tmp_path_factory.mktemp("template") / name)
    (folder / "chat_template.json").unlink()
    shutil.copyfile(SOURCE / "models/templates" / f"{TEMPLATES[name]}.jinja", folder / "chat_template.jinja")
    return folder


@pytest.mark.parametrize("name", TEMPLATES)
def test_images_stand_where_transformers_puts_them(tmp_path_factory, name):
    folder = with_template(tmp_path_factory, name)
    for parts in [(QUESTION, noise(90, 60)), (noise(60, 90), "and", noise(90, 60), QUESTION)]:
        assert prepare(folder, *parts).prompt.token_ids == reference_inputs(folder, *parts)["input_ids"][0].tolist()


def test_a_clip_stands_where_transformers_puts_it(tmp_path_factory):
    folder, frames = with_template(tmp_path_factory, "qwen3_5_vision"), frames_of(4)
    inputs = reference_inputs(folder, frames, QUESTION, **sampling(4, 2))
    assert prepare(folder, video(frames, fps=2), QUESTION).prompt.token_ids == inputs["input_ids"][0].tolist()
