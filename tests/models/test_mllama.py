import asyncio
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoProcessor

from tests.driving import answer, make_request, run
from tests.models.image_families import (
    QUESTION,
    VOCAB_SIZE,
    ImageFamily,
    make_engine,
    noise,
    prepare,
    write_json,
    write_model,
    write_tokenizer,
)
from tests.models.oracle import reference_logprobs, reference_model
from tests.prompts.factories import make_builder
from whimbrel.core.errors import RequestError
from whimbrel.ops.interface import LOGPROB_FLOOR

START, END, IMAGE = SPECIAL = ["<|begin_of_text|>", "<|eot_id|>", "<|image|>"]
IMAGE_ID = VOCAB_SIZE + 2  # the first id that the head lacks, as in the published model
TEXT = {
    "model_type": "mllama_text_model",
    "vocab_size": IMAGE_ID,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 5,
    "cross_attention_layers": [1, 3],
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rope_theta": 500.0,
    "bos_token_id": VOCAB_SIZE,
    "eos_token_id": [VOCAB_SIZE + 1],
    "pad_token_id": 0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}
VISION = {
    "model_type": "mllama_vision_model",
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_global_layers": 2,
    "attention_heads": 2,
    "image_size": 56,
    "patch_size": 14,
    "max_num_tiles": 4,
    "intermediate_layers_indices": [0, 1],
    "vision_output_dim": 144,
}
PUBLISHED_NAMES = [
    (r"^model\.language_model", "language_model.model"),
    (r"^lm_head", "language_model.lm_head"),
    (r"^model\.", ""),
]
ROWS_PER_TILE = 17


def write_checkpoint(folder, names=PUBLISHED_NAMES):
    config = {"model_type": "mllama", "text_config": TEXT, "vision_config": VISION, "image_token_index": IMAGE_ID}
    # Tables of tile positions are so wide that their seeded values would be too small to show.
    write_model(
        folder, config, names, lambda name, weight: weight * (8 if "positional" in name and weight.ndim > 1 else 1)
    )
    write_tokenizer(folder, SPECIAL, start=START, end=END, image=IMAGE, bos_token=START)
    write_json(
        folder / "preprocessor_config.json",
        {
            "image_processor_type": "MllamaImageProcessor",
            "processor_class": "MllamaProcessor",
            "max_image_tiles": 4,
            "size": {"height": 56, "width": 56},
            "image_mean": [0.48145466, 0.4578275, 0.40821073],
            "resample": 2,
            "image_std": [0.26862954, 0.26130258, 0.27577711],
        },
    )
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("mllama"))


class TestMllama(ImageFamily):
    sizes = ((100, 90), (50, 40), (40, 160))  # 2 by 2 tiles, one, and 3 by 1

    def expected_logprobs(self, folder, token_ids, inputs):
        """In transformers, tokens before the first image see all images. Meta's code hides them, as done here."""
        with ExitStack() as hooks:
            if "cross_attention_mask" in inputs:
                mask = inputs["cross_attention_mask"]
                mask = mask[:, torch.arange(len(token_ids)).clamp(max=mask.shape[1] - 1)]
                inputs = inputs | {"cross_attention_mask": mask}
                sees = mask.flatten(2).any(-1, keepdim=True)
                for index in TEXT["cross_attention_layers"] if not sees.all() else ():
                    o_proj = reference_model(folder).model.language_model.layers[index].cross_attn.o_proj
                    hooks.enter_context(o_proj.register_forward_hook(lambda _, __, output: output * sees))
            logprobs = reference_logprobs(folder, token_ids, **inputs)
        return np.pad(logprobs, ((0, 0), (0, 1)), constant_values=LOGPROB_FLOOR)

    def test_a_prompt_that_starts_with_images_matches_transformers_as_it_is(self, folder):
        text, images = IMAGE * 2 + START + QUESTION, [noise(*size) for size in self.sizes[:2]]
        with closing(make_builder(folder, trusted=True)) as builder:
            prepared = asyncio.run(builder.from_text(text, multi_modal_data={"image": images}))
        inputs = AutoProcessor.from_pretrained(folder)(text=[text], images=[images], return_tensors="pt")
        self.assert_matches(folder, prepared, dict(inputs))


def test_the_image_token_is_never_generated(folder):
    got = answer(make_engine(folder), [1, 2, 3], temperature=2, logit_bias={IMAGE_ID: 100}, max_tokens=20)
    assert max(got.token_ids) < IMAGE_ID


def test_eight_images_in_a_row_are_each_encoded_once(folder):
    prepared, engine = (
        prepare(folder, *(noise(100, 90, seed) for seed in range(8))),
        make_engine(folder, max_num_seqs=1),
    )
    tower, shapes = engine.runner.model.vision_model, []
    encode = tower.encode
    tower.encode = lambda tiles, shape_id: shapes.append(shape_id) or encode(tiles, shape_id)
    engine.scheduler.budgets = replace(engine.scheduler.budgets, encoder_rows=1)  # a layer a step, as at real sizes
    assert len(answer(engine, prepared.prompt, prepared.tensors).token_ids) == 8
    assert len(shapes) == 8


def test_nine_images_in_a_row_are_refused(folder):
    with pytest.raises(RequestError, match="at most 8 images in a row"):
        prepare(folder, *[noise(20, 20)] * 9)


def test_requests_that_take_turns_in_a_small_cache_give_the_same_bits(folder):
    prompts = [prepare(folder, noise(100, 90, seed), "Hm?") for seed in range(4)]
    tensors = {digest: item for prepared in prompts for digest, item in prepared.tensors.items()}
    requests = [make_request(prepared.prompt, str(at), max_tokens=100) for at, prepared in enumerate(prompts)]
    small = make_engine(folder, kv_cache_memory="150KiB")
    assert run(small, *requests, tensors=tensors) == run(make_engine(folder), *requests, tensors=tensors)
    assert small.load().num_preemptions > 0


@pytest.mark.parametrize("options, num_tiles", [({}, 4), ({"detail": "low"}, 1), ({"max_image_tokens": 40}, 2)])
def test_a_token_budget_limits_the_tiles(folder, options, num_tiles):
    assert prepare(folder, noise(400, 90), **options).prompt.media[0].num_rows == num_tiles * ROWS_PER_TILE


def test_the_names_of_transformers_modules_load_too(folder, tmp_path):
    prepared, nested = prepare(folder, noise(60, 90), QUESTION), write_checkpoint(tmp_path, names=())
    one, other = (answer(make_engine(each), prepared.prompt, prepared.tensors) for each in (folder, nested))
    assert one == other
