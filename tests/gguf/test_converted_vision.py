"""More families with a tower through llama.cpp's converter, against transformers on the original checkpoints."""

from unittest.mock import patch

import pytest

from tests.gguf.llama_cpp import conversion, needs_source, run_scripts
from tests.gguf.test_converted_towers import edit_config, image, start
from tests.models import tiny_qwen3_vl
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
    "qwen3_5_moe_vision": "Qwen3_5Moe",
    "gemma3_vision": "Gemma3",
    "mistral3": "Mistral3",
    "ministral3_vision": "Mistral3",
    "lfm2_5_vl": "Lfm2Vl",
    "lfm2_vl": "Lfm2Vl",
    "lighton_ocr": "LightOnOCR",
}
# So Mistral 3's decoder becomes a `llama`, as in its first files, and Ministral 3's a `mistral3`.
DECODER_CLASSES = {"mistral3": "Mistral", "lfm2_5_vl": "Lfm2", "lfm2_vl": "Lfm2", "lighton_ocr": "Qwen3"}


def write_checkpoint(name, folder):
    """What a GGUF has no key for is set as the published models have it."""
    with patch.dict(tiny_qwen3_vl.CONFIGS["qwen3_5_moe_vision"]["text_config"], attention_bias=False):
        WRITERS[name](folder)
    edit_config(folder, architectures=[f"{CLASSES[name]}ForConditionalGeneration"])
    if name in DECODER_CLASSES:
        edit_config(folder, "text_config", architectures=[f"{DECODER_CLASSES[name]}ForCausalLM"])
    if name.startswith("qwen"):
        edit_config(folder, file="preprocessor_config.json", size={"shortest_edge": 65536, "longest_edge": 16777216})
    if name == "gemma3_vision":
        edit_config(folder, "text_config", query_pre_attn_scalar=32, sliding_window_pattern=6)
    if name.startswith("lfm2"):
        published = {"min_image_tokens": 64, "max_image_tokens": 256, "use_thumbnail": True}
        edit_config(folder, "image_processor", "processor_config.json", **published)
        edit_config(folder, "vision_config", layer_norm_eps=1e-6)
    if name == "lighton_ocr":
        edit_config(folder, "image_processor", "processor_config.json", patch_size=28)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made, jobs = {}, []
    for name in CLASSES:
        folder = made[name] = tmp_path_factory.mktemp(name)
        write_checkpoint(name, folder)
        jobs.append(conversion(folder, folder / "model.gguf", *["--no-mtp"] * name.startswith("qwen3_5")))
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
    first = noise(900, 610) if name.startswith("lfm2") else noise(196, 84)  # large enough to be cut into tiles
    second = noise(60, 130)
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
