"""What a family with a tower promises beyond `ImageFamily`: adapters, ranks, caps, and its decoder alone."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.driving import answer, run
from tests.models.adapters import weights_of
from tests.models.image_families import QUESTION, ImageFamily, make_engine, noise, prepare, reference_inputs, write_json
from tests.models.oracle import EXACT, errors, reference_logprobs
from tests.models.test_lora_reach import ask, distance_from_peft, train
from whimbrel.models.layers.pixels import leveled

_TOWER_NAMES = ("visual", "vision", "projector")
# Each differs from another checkpoint in a few options. A quick run only compares it with transformers once.
VARIANTS = ("qwen3_vl_moe", "qwen3_5_moe_vision", "ministral3_vision", "lighton_ocr", "lfm2_vl")


def with_slow_variants(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in VARIANTS)) for name in names]


def for_whole_answer(inputs, num_tokens):
    """transformers' inputs but for the ids. The kinds of tokens must cover the answer too."""
    media = {key: value for key, value in inputs.items() if key not in ("input_ids", "attention_mask")}
    for key in media.keys() & {"mm_token_type_ids", "token_type_ids"}:
        media[key] = torch.nn.functional.pad(media[key], (0, num_tokens - media[key].shape[1]))
    return media


class TowerFamily(ImageFamily):
    fewest_tokens = 1  # of an image

    def expected_logprobs(self, folder, token_ids, inputs):
        return reference_logprobs(folder, token_ids, **for_whole_answer(inputs, len(token_ids)))

    def their_pixels(self, inputs):
        return inputs["pixel_values"]

    def test_the_pixels_are_the_very_values_of_transformers(self, folder):
        """Its order is its own, and the logprobs tell whether ours fits the tower."""
        for size in self.sizes:
            (tensors,) = prepare(folder, noise(*size)).tensors.values()
            ours = [leveled(pixels, tensors["levels"]).ravel() for key, pixels in tensors.items() if key != "levels"]
            theirs = self.their_pixels(reference_inputs(folder, noise(*size))).numpy().ravel()
            assert np.array_equal(np.sort(np.concatenate(ours)), np.sort(theirs))

    @pytest.mark.filterwarnings("ignore::UserWarning")
    def test_an_adapter_on_tower_and_decoder_matches_peft_on_two_ranks(self, folder, tmp_path):
        adapter = train(folder, tmp_path, target_modules=self.adapted_modules)
        parts = [noise(*self.sizes[0]), QUESTION]
        prepared, inputs = prepare(folder, *parts), reference_inputs(folder, *parts)
        banned = {prepared.prompt.media[0].placeholder_id: -100}
        requests = [ask(prepared.prompt, each, logit_bias=banned) for each in (None, adapter)]
        with closing(make_engine(folder, lora=adapter, dtype="float32", tensor_parallel_size=2)) as engine:
            base, adapted = run(engine, *requests, tensors=prepared.tensors)
            assert engine.executor.adapters.tower_digests
        ids = prepared.prompt.token_ids
        assert errors(base, ids, self.expected_logprobs(folder, ids + base.token_ids, inputs)).max() < EXACT
        media = for_whole_answer(inputs, len(ids + adapted.token_ids))
        assert distance_from_peft(folder, adapter, adapted, ids, **media) < EXACT

    def test_an_image_never_passes_max_image_tokens(self, folder):
        for size in [(900, 700), (600, 3), (1, 1)]:
            for most in (self.fewest_tokens, 3 * self.fewest_tokens, 20 * self.fewest_tokens):
                prepared = prepare(folder, noise(*size), max_image_tokens=most)
                assert 1 <= prepared.prompt.media[0].num_rows <= most

    def test_the_decoder_saved_alone_gives_the_same_bits(self, folder, tmp_path):
        alone = shutil.copytree(folder, tmp_path / "alone")
        config = json.loads((folder / "config.json").read_text())
        weights = {
            name.replace("language_model.", ""): weight
            for name, weight in weights_of(folder).items()
            if not any(part in name for part in _TOWER_NAMES)
        }
        save_file(weights, alone / "model.safetensors")
        own = {"model_type": f"{config['model_type']}_text", "tie_word_embeddings": "lm_head.weight" not in weights}
        write_json(alone / "config.json", own | config["text_config"])
        prompt = prepare(folder, QUESTION).prompt
        assert answer(make_engine(alone), prompt) == answer(make_engine(folder), prompt)
