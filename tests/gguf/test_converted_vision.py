"""More families with a tower through llama.cpp's converter, against transformers on the original checkpoints."""

import pytest

from tests.gguf.llama_cpp import conversion, needs_source, run_scripts
from tests.gguf.test_converted_towers import edit_config, image, start
from tests.models.adapters import WRITERS
from tests.models.image_families import QUESTION, noise, reference_inputs
from tests.models.oracle import EXACT, errors, reference_logprobs
from tests.models.recorded import ask
from tests.models.test_qwen2_vl import frames_of, video
from tests.models.test_qwen3_vl import sampling
from tests.prompts.factories import chat, user

pytestmark = [needs_source, pytest.mark.slow]

CLASSES = {
    "qwen3_vl": "Qwen3VL",
    "qwen3_vl_moe": "Qwen3VLMoe",
    "qwen3_5_vision": "Qwen3_5",
    "lighton_ocr": "LightOnOCR",
}


def write_checkpoint(name, folder):
    """What a GGUF has no key for is set as the published models have it."""
    WRITERS[name](folder)
    edit_config(folder, architectures=[f"{CLASSES[name]}ForConditionalGeneration"])
    if name.startswith("qwen"):
        edit_config(folder, file="preprocessor_config.json", size={"shortest_edge": 65536, "longest_edge": 16777216})
    if name == "lighton_ocr":
        edit_config(folder, "text_config", architectures=["Qwen3ForCausalLM"])
        edit_config(folder, "image_processor", "processor_config.json", patch_size=28)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made, jobs = {}, []
    for name in CLASSES:
        folder = made[name] = tmp_path_factory.mktemp(name)
        write_checkpoint(name, folder)
        jobs.append(conversion(folder, folder / "model.gguf"))
        jobs.append(conversion(folder, folder / "mmproj-model-f32.gguf", "--mmproj"))
    run_scripts(*jobs)
    return made


def assert_matches(folder, engine, prepared, inputs):
    ids = inputs.pop("input_ids")[0].tolist()
    del inputs["attention_mask"]
    assert prepared.prompt.token_ids == ids
    got = ask(engine, prepared, max_tokens=1, prompt_logprobs=5)
    assert errors(got, ids, [*reference_logprobs(folder, ids, **inputs), None]).max() < EXACT


@pytest.mark.parametrize("name", CLASSES)
def test_images_match_transformers(folders, name):
    builder, engine = start(folders[name])
    first, second = noise(196, 84), noise(60, 130)
    prepared = chat(builder, user(image(first), "and", image(second), QUESTION))
    assert_matches(folders[name], engine, prepared, reference_inputs(folders[name], first, "and", second, QUESTION))


@pytest.mark.parametrize("name", [name for name in CLASSES if name.startswith("qwen")])
def test_a_clip_matches_transformers(folders, name):
    builder, engine = start(folders[name])
    frames = frames_of(5)
    inputs = reference_inputs(folders[name], frames, QUESTION, **sampling(5, 2))
    assert_matches(folders[name], engine, chat(builder, user(video(frames, fps=2), QUESTION)), inputs)


@pytest.mark.parametrize("name", CLASSES)
def test_without_its_projector_a_model_takes_text(folders, name):
    builder, engine = start(folders[name], mmproj="none")
    assert builder.modalities == ()
    assert_matches(folders[name], engine, chat(builder, user(QUESTION)), reference_inputs(folders[name], QUESTION))
