"""SmolLM2, SmolVLM and GPT-2 as published, against transformers in float32."""

import asyncio
from functools import cache
from pydoc_data.topics import topics

import numpy as np
import pytest
from PIL import Image
from skimage import data
from transformers import AutoTokenizer

from tests.checkpoints import download
from tests.driving import answer
from tests.models.image_families import builder, make_engine
from tests.models.oracle import EXACT, errors, reference_logprobs, reference_model, reference_processor

QUESTION = [{"role": "user", "content": "Why do shorebirds migrate so far? Answer in a few sentences."}]


def prepare(folder, messages, **options):
    return asyncio.run(builder(folder).from_messages(messages, **options))


def about_photographs(folder, photographs, longest_edge):
    """Our prompt, and transformers' inputs for the same conversation."""
    images, size = [Image.fromarray(photograph) for photograph in photographs], {"longest_edge": longest_edge}
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": "Describe this."}]
    messages, processor = [{"role": "user", "content": content}], reference_processor(folder)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    theirs = dict(processor(text=text, images=[images], size=size, return_tensors="pt"))
    ours = prepare(folder, messages, mm_processor_kwargs={"size": size})
    assert ours.prompt.token_ids == theirs.pop("input_ids")[0].tolist()
    return ours, {"pixel_values": theirs["pixel_values"]}


@cache
def about_photograph(folder, name):
    """With the output of transformers' tower in place of its input, since that is nearly all of the work."""
    ours, media = about_photographs(folder, [getattr(data, name)()], 512)
    features = reference_model(folder).get_image_features(**media, return_dict=True)
    return ours, {"mm_encoder_outputs": {"image": features}}


def millinats(entries, expected):
    """KL divergence from the reference at the last tokens, with all but those that we list as one outcome."""
    divergences = []
    for entry, row in zip(entries, expected[-len(entries) - 1 : -1], strict=True):
        p, q = np.exp(row[entry.top_token_ids].astype(float)), np.exp(entry.top_logprobs)
        p, q = np.append(p, max(1 - p.sum(), 1e-7)), np.append(q, max(1 - q.sum(), 1e-7))
        divergences.append(1000 * (p * np.log(p / q)).sum())
    return divergences


def test_smollm2_matches_transformers(smollm2):
    ids = prepare(smollm2, QUESTION).prompt.token_ids
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    assert ids == tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    got = answer(make_engine(smollm2, dtype="float32"), ids, prompt_logprobs=5)
    assert errors(got, ids, reference_logprobs(smollm2, ids + got.token_ids)).max() < EXACT


@cache
def prose(folder):
    """Token ids of 600 places in English that Python ships, and transformers' logprobs there."""
    text = " ".join(topics["objects"].split())
    ids = AutoTokenizer.from_pretrained(folder).encode(text)[:601]
    return ids, reference_logprobs(folder, ids)


# The limits of int8 and int4 are 1.3 times what AVX2 measures. A mean over given text moves far less with the bits
# than one greedy answer does. 16 bits measure 0.02, and more where instructions round their inputs to bfloat16.
@pytest.mark.parametrize(("quantization", "limit"), [(None, 0.5), ("int8", 1.85), ("int4", 137)])
def test_smollm2_stays_near_float32(smollm2, quantization, limit):
    ids, expected = prose(smollm2)
    got = answer(make_engine(smollm2, quantization=quantization), ids, max_tokens=0, prompt_logprobs=20)
    assert np.mean(millinats(got.prompt_logprobs, expected)) < limit


def test_smolvlm_matches_transformers(smolvlm):
    ours, media = about_photograph(smolvlm, "chelsea")
    got = answer(make_engine(smolvlm, dtype="float32"), ours.prompt, ours.tensors)
    ids = ours.prompt.token_ids
    assert errors(got, ids, reference_logprobs(smolvlm, ids + got.token_ids, **media)).max() < EXACT


def test_several_tiled_images_match_transformers_in_steps_smaller_than_a_tile(tiny_checkpoint):
    folder = tiny_checkpoint("idefics3")
    ours, media = about_photographs(folder, [data.chelsea()[:100], data.astronaut()], 1024)
    got = answer(make_engine(folder, dtype="float32", max_num_batched_tokens=50), ours.prompt, ours.tensors)
    ids = ours.prompt.token_ids
    assert errors(got, ids, reference_logprobs(folder, ids + got.token_ids, **media)).max() < EXACT


def test_smolvlm_at_int8_stays_under_ten_millinats_on_photographs(smolvlm):
    engine, divergences = make_engine(smolvlm, quantization="int8"), []
    for photograph in ("chelsea", "astronaut", "coffee"):
        ours, media = about_photograph(smolvlm, photograph)
        got = answer(engine, ours.prompt, ours.tensors, max_tokens=40, logprobs=100, ignore_eos=False)
        divergences += millinats(
            got.logprobs, reference_logprobs(smolvlm, ours.prompt.token_ids + got.token_ids, **media)
        )
    assert np.mean(divergences) < 10


@pytest.mark.slow
def test_gpt2_matches_transformers():
    folder, text = download("openai-community/gpt2"), "The whimbrel is a wader that breeds across much of"
    ids = builder(folder).backend.encode(text).ids
    assert ids == AutoTokenizer.from_pretrained(folder)(text).input_ids
    got = answer(make_engine(folder, dtype="float32"), ids, prompt_logprobs=5)
    assert errors(got, ids, reference_logprobs(folder, ids + got.token_ids)).max() < EXACT
