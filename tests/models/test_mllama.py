import asyncio
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.driving import answer, make_request, run
from tests.models.adapters import small_checkpoint
from tests.models.image_families import (
    QUESTION,
    ImageFamily,
    builder,
    make_engine,
    noise,
    prepare,
)
from tests.models.oracle import reference_logprobs, reference_model, reference_processor
from tests.models.tiny_mllama import IMAGE, IMAGE_ID, ROWS_PER_TILE, START, TEXT, write
from whimbrel.core.errors import RequestError
from whimbrel.ops.interface import LOGPROB_FLOOR


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_checkpoint(tmp_path_factory, "mllama")


def keeping_layer_inputs(folder):
    def shift(_, inputs, output):
        output.hidden_states = (inputs[0], *output.hidden_states[:-1])

    return reference_model(folder).model.vision_model.transformer.register_forward_hook(shift)


class TestMllama(ImageFamily):
    sizes = ((100, 90), (50, 40), (40, 160))  # 2 by 2 tiles, one, and 3 by 1

    def expected_logprobs(self, folder, token_ids, inputs):
        """In transformers, tokens before the first image see all images. Meta's code hides them, as done here.

        Of the tower's intermediate layers transformers keeps the outputs, and Meta's code the inputs.
        """
        with ExitStack() as hooks:
            hooks.enter_context(keeping_layer_inputs(folder))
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
        prepared = asyncio.run(builder(folder).from_text(text, multi_modal_data={"image": images}))
        inputs = reference_processor(folder)(text=[text], images=[images], return_tensors="pt")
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
    prepared, nested = prepare(folder, noise(60, 90), QUESTION), write(tmp_path, names=())
    one, other = (answer(make_engine(each), prepared.prompt, prepared.tensors) for each in (folder, nested))
    assert one == other
