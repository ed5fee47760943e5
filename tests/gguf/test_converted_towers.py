"""Tiny checkpoints of the multimodal families, through llama.cpp's converters, against the originals' references."""

import json
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import write_tiny
from tests.gguf.llama_cpp import conversion, needs_source, run_scripts
from tests.models import test_gemma4 as gemma4
from tests.models import tiny_llama4, tiny_minicpm, tiny_qwen2_vl
from tests.models.gemma4_checkpoints import GEMMA4, gemma4_logprobs, write_gemma4
from tests.models.image_families import QUESTION, noise, reference_inputs
from tests.models.oracle import EXACT, errors, reference_logprobs, reference_model, reference_processor
from tests.models.recorded import answers, ask, worst_error
from tests.prompts.factories import chat, user
from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.core.errors import RequestError
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine
from whimbrel.prompts.builder import PromptBuilder
from whimbrel.prompts.settings import PromptSettings

pytestmark = [needs_source, pytest.mark.slow]

CLASSES = {
    "idefics3": "Idefics3",
    "qwen2_vl": "Qwen2VL",
    "qwen2_5_vl": "Qwen2_5_VL",
    "scout": "Llama4",
    "maverick": "Llama4",
}
MINICPM = {"v2.6": (3, "Qwen2"), "v4.5": (6, "Qwen3"), "o2.6": (4, "Qwen2"), "o4.5": (100045, "Qwen3")}


def edit_config(folder, section=None, file="config.json", **changes):
    config = json.loads((folder / file).read_text())
    (config[section] if section else config).update(changes)
    (folder / file).write_text(json.dumps(config))


def write_checkpoint(name, folder):
    """What a GGUF has no key for is set as the published models have it."""
    if name in GEMMA4:
        write_gemma4(name, folder)
        edit_config(folder, "image_processor", "processor_config.json", image_mean=[0.0] * 3, image_std=[1.0] * 3)
        if name == "e_series":
            edit_config(folder, "audio_config", attention_logit_cap=50.0)
        return
    if name in tiny_llama4.VARIANTS:
        with patch.dict(tiny_llama4.VISION, num_hidden_layers=3):  # the converter needs a layer 2 to name fc2
            tiny_llama4.write(name, folder)
        edit_config(
            folder, "text_config", attention_chunk_size=8192, floor_scale=8192, attn_scale=0.1, use_qk_norm=True
        )
    elif name in tiny_qwen2_vl.CONFIGS:
        tiny_qwen2_vl.write(name, folder)
    else:
        write_tiny(name, folder)
        edit_config(folder, "text_config", architectures=["LlamaForCausalLM"])
        edit_config(folder, file="preprocessor_config.json", size={"longest_edge": 1024})
    edit_config(folder, architectures=[f"{CLASSES[name]}ForConditionalGeneration"])


def minicpm_jobs(name, folder):
    """llama.cpp parts a checkpoint with the authors' code, so that is done here. Its converters take the parts."""
    version, decoder = MINICPM[name]
    tiny_minicpm.write(name, folder, image_size=112)
    weights = load_file(folder / "model.safetensors")

    def part(prefix):
        return {key.removeprefix(prefix): value.float() for key, value in weights.items() if key.startswith(prefix)}

    torch.save(part("vpm."), folder / "minicpmv.clip")
    torch.save({f"resampler.{key}": value for key, value in part("resampler.").items()}, folder / "minicpmv.projector")
    edit_config(folder, vision_config=tiny_minicpm.VISION)
    (text := folder / "decoder").mkdir()
    save_file(part("llm."), text / "model.safetensors")
    for file in ("config.json", "tokenizer.json"):
        (text / file).write_bytes((folder / file).read_bytes())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    own = {key: settings[key] for key in ("eos_token", "chat_template")} | {
        "tokenizer_class": "PreTrainedTokenizerFast"
    }
    (text / "tokenizer_config.json").write_text(json.dumps(own))
    edit_config(text, model_type=decoder.lower(), architectures=[f"{decoder}ForCausalLM"], vision_config=None)
    script = "tools/mtmd/legacy-models/minicpmv-convert-image-encoder-to-gguf.py"
    colours = ["--image-mean", 0.5, 0.4, 0.6, "--image-std", 0.5, 0.3, 0.4]
    tower = [script, "-m", folder, "--minicpmv_version", version, "--use-f32", *colours]
    return [conversion(text, folder / "model.gguf"), tower]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each has its checkpoint, model.gguf and mmproj-model-f32.gguf."""
    made, jobs = {}, []
    for name in (*CLASSES, *GEMMA4, *MINICPM):
        folder = made[name] = tmp_path_factory.mktemp(name)
        if name in MINICPM:
            jobs += minicpm_jobs(name, folder)
        else:
            write_checkpoint(name, folder)
            jobs.append(conversion(folder, folder / "model.gguf"))
            jobs.append(conversion(folder, folder / "mmproj-model-f32.gguf", "--mmproj"))
    run_scripts(*jobs)
    return made


def start(folder, mmproj="mmproj-model-f32.gguf", **options):
    checkpoint = open_checkpoint(str(folder / "model.gguf"), mmproj=mmproj, **options)
    engine = Engine(checkpoint, EngineSettings(device="cpu", dtype="float32", threads=1, kv_cache_memory="64MiB"))
    return PromptBuilder(checkpoint, PromptSettings(), trusted=True), engine


def image(picture):
    return {"type": "image", "image": picture}


@pytest.mark.parametrize("name", CLASSES)
def test_images_match_transformers(folders, name):
    builder, engine = start(folders[name])
    first, second = noise(200, 90), noise(60, 130)
    prepared = chat(builder, user(image(first), "and", image(second), QUESTION))
    inputs = reference_inputs(folders[name], first, "and", second, QUESTION)
    ids = inputs.pop("input_ids")[0].tolist()
    del inputs["attention_mask"]
    inputs["pixel_values"] = inputs["pixel_values"].float()
    assert prepared.prompt.token_ids == ids
    got = ask(engine, prepared, max_tokens=1, prompt_logprobs=5)
    expected = reference_logprobs(folders[name], ids, **inputs)
    assert errors(got, ids, [*expected, None]).max() < EXACT


@pytest.mark.parametrize("name", GEMMA4)
def test_gemma4_matches_transformers(folders, name):
    builder, engine = start(folders[name])
    picture, sounds = gemma4.noise(90, 60), [gemma4.sound(9000)] if name in gemma4.HEARING else []
    messages = user(picture, *sounds, "Is this the way?")
    prepared = chat(builder, messages, mm_processor_kwargs={"max_soft_tokens": 70})
    processor = reference_processor(folders[name])
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    audio = [each["audio"] for each in sounds] or None
    made = dict(processor(text=text, images=[picture["image"]], audio=audio, max_soft_tokens=70, return_tensors="pt"))
    ids = made.pop("input_ids")[0].tolist()
    assert prepared.prompt.token_ids == ids
    media = {key: value for key, value in made.items() if key not in ("attention_mask", "mm_token_type_ids")}
    got = ask(engine, prepared, prompt_logprobs=5, logit_bias=gemma4.NO_PLACEHOLDERS)
    expected = gemma4_logprobs(reference_model(folders[name]), ids + got.token_ids, **media)
    assert errors(got, ids, expected).max() < EXACT


@pytest.mark.parametrize("name", MINICPM)
def test_minicpm_matches_the_authors_code(folders, name):
    builder, engine = start(folders[name], tokenizer=str(folders[name]))  # whose splitting rule has no name
    for case in ("images", "video"):
        prepared = chat(builder, tiny_minicpm.CASES[case][0])
        assert worst_error(engine, prepared, answers("minicpm")[f"{name} {case}"]) < EXACT


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "scout", "e_series", "unified"])
def test_without_its_projector_a_model_takes_text(folders, name):
    builder, engine = start(folders[name], mmproj="none")
    prepared = chat(builder, user(QUESTION))
    ids = prepared.prompt.token_ids
    got = ask(engine, prepared, max_tokens=1, prompt_logprobs=5)
    assert errors(got, ids, [*reference_logprobs(folders[name], ids), None]).max() < EXACT
    with pytest.raises(RequestError, match="image"):
        chat(builder, user(image(noise(20, 20))))
