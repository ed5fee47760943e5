import asyncio
import json
import shutil
from functools import cache
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace
from transformers import AutoProcessor

from tests.driving import answer, make_request, run
from tests.models import image_families
from tests.models.adapters import small_checkpoint
from tests.models.gemma4_checkpoints import GEMMA4, IDS, TOKENS, VIDEO_FRAMES, WINDOW, gemma4_logprobs, write_gemma4
from tests.models.image_families import make_engine
from tests.models.oracle import EXACT, errors, reference_model
from tests.models.recorded import ask
from tests.prompts.factories import assert_same_media, chat, clip, make_builder, part, picture, recording, tone, user
from whimbrel.core.errors import RequestError, StartupError

HEARING = ["e_series", "unified"]
TEXT_IDS = Random(0).choices(range(len(TOKENS)), k=400)  # stray placeholders among them


def noise(width, height, seed=0):
    return {"type": "image", "image": image_families.noise(width, height, seed)}


def sound(num_samples):
    hiss = np.random.default_rng(num_samples).normal(0, 0.2, num_samples) * np.abs(tone(16000, 40, 3)[:num_samples])
    return {"type": "audio", "audio": (hiss + tone(16000, 40)[:num_samples] / 8).astype(np.float32)}


def film(num_frames, fps=0.1, size=(64, 48)):
    frames = np.stack([noise(*size, seed)["image"] for seed in range(num_frames)])
    return {"type": "video", "video": (frames, {"fps": fps, "total_num_frames": num_frames})}


PROMPTS = {
    "text": ["Is this the way to the sea, or is that? " * 4],
    "image": [noise(90, 60), "What is this?"],
    "images": [noise(300, 200), noise(31, 77), "and", noise(1, 1), noise(499, 1), noise(3, 257), "Compare."],
    "video": ["Look:", film(10), "Then", film(VIDEO_FRAMES, 2, (20, 50)), noise(40, 40)],
    "audio": [sound(21000), "Who speaks?", sound(641), sound(161)],
    "image and audio": [noise(50, 70), sound(9000), "Do they agree?"],
}
CASES = [(name, kind) for name in GEMMA4 for kind in PROMPTS if "audio" not in kind or name in HEARING]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return lambda name: small_checkpoint(tmp_path_factory, f"gemma4_{name}")


@pytest.fixture(scope="module")
def prepare(folder):
    builder = cache(lambda name: make_builder(folder(name), trusted=True))
    return lambda name, *parts, **kwargs: chat(builder(name), user(*parts), mm_processor_kwargs=kwargs)


@pytest.fixture(scope="module")
def engine(folder):
    """Engines are shared, so they cache no prefix."""
    return cache(lambda name, **settings: make_engine(folder(name), enable_prefix_caching=False, **settings))


@pytest.fixture(scope="module")
def reference_inputs(folder):
    processor = cache(lambda name: AutoProcessor.from_pretrained(folder(name)))

    def inputs(name, *parts, **kwargs):
        given = {
            kind: [p[kind] for p in parts if isinstance(p, dict) and kind in p] for kind in ("image", "audio", "video")
        }
        videos = [frames for frames, _ in given["video"]]
        if videos:
            kwargs["video_metadata"] = [dict(metadata) for _, metadata in given["video"]]
        images = [np.array(image).transpose(2, 0, 1) for image in given["image"]]
        made = processor(name)(
            text=processor(name).tokenizer.apply_chat_template(
                user(*parts), add_generation_prompt=True, tokenize=False
            ),
            images=images or None,
            audio=given["audio"] or None,
            videos=[frames.transpose(0, 3, 1, 2) for frames in videos] or None,
            input_data_format="channels_first",
            return_tensors="pt",
            **kwargs,
        )
        text_only = ("input_ids", "attention_mask", "mm_token_type_ids", "video_metadata")
        return made["input_ids"][0].tolist(), {key: value for key, value in made.items() if key not in text_only}

    return inputs


def distances(folder, got, prompt_ids, media):
    return errors(got, prompt_ids, gemma4_logprobs(reference_model(folder), prompt_ids + got.token_ids, **media))


# In the reference, a placeholder that the model writes would ask for a row of the tower's.
NO_PLACEHOLDERS = {IDS[f"<|{kind}|>"]: -100 for kind in ("image", "audio", "video")}


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_ids_and_float32_logprobs_match_transformers(folder, prepare, engine, reference_inputs, name, kind):
    prepared, (ids, media) = prepare(name, *PROMPTS[kind]), reference_inputs(name, *PROMPTS[kind])
    assert prepared.prompt.token_ids == ids
    whole = ask(engine(name, dtype="float32"), prepared, prompt_logprobs=5, logit_bias=NO_PLACEHOLDERS)
    assert distances(folder(name), whole, ids, media).max() < EXACT
    # Steps smaller than an item, most of which want no logits.
    in_pieces = ask(engine(name, dtype="float32", max_num_batched_tokens=24), prepared, logit_bias=NO_PLACEHOLDERS)
    assert (in_pieces.token_ids, in_pieces.logprobs) == (whole.token_ids, whole.logprobs)


@pytest.mark.parametrize("name", GEMMA4)
def test_the_reference_ops_match_transformers(folder, prepare, reference_inputs, name):
    parts = PROMPTS["image and audio" if name in HEARING else "image"]
    engine = make_engine(folder(name), device="reference", max_num_batched_tokens=48)
    got = ask(engine, prepare(name, *parts), logit_bias=NO_PLACEHOLDERS)
    assert distances(folder(name), got, *reference_inputs(name, *parts)).max() < EXACT


def test_a_placeholder_without_an_item_reads_as_padding_as_in_transformers(folder, engine):
    ids = [*TEXT_IDS[:20], IDS["<|image|>"], IDS["<|audio|>"], IDS["<|video|>"], *TEXT_IDS[20:30]]
    got = answer(engine("e_series", dtype="float32"), ids, prompt_logprobs=5)
    assert distances(folder("e_series"), got, ids, {}).max() < EXACT


def test_the_largest_image_is_seen_whole(folder, prepare, engine, reference_inputs):
    parts = [noise(800, 560), "Read it."]
    prepared = prepare("unified", *parts, max_soft_tokens=1120)
    assert [end - start for start, end in prepared.prompt.spans] == [1120]
    got = ask(engine("unified", dtype="float32"), prepared, logit_bias=NO_PLACEHOLDERS)
    inputs = reference_inputs("unified", *parts, max_soft_tokens=1120)
    assert distances(folder("unified"), got, *inputs).max() < EXACT
    causal = answer(
        engine("unified", dtype="float32"),
        replace(prepared.prompt, spans=()),
        prepared.tensors,
        logit_bias=NO_PLACEHOLDERS,
    )
    assert distances(folder("unified"), causal, *inputs).max() > 10 * EXACT


@pytest.mark.parametrize("name", ["e_series", "moe", "unified"])
def test_a_checkpoint_saved_by_transformers_gives_the_same_bits(prepare, engine, tmp_path, name):
    prepared = prepare(name, *PROMPTS["image"])
    assert ask(make_engine(write_gemma4(name, tmp_path, published=False)), prepared) == ask(engine(name), prepared)


@pytest.mark.parametrize("name", GEMMA4)
def test_batched_and_cached_requests_give_the_bits_of_lone_cold_ones(folder, prepare, engine, name):
    prompts = [prepare(name, *PROMPTS[kind]) for case, kind in CASES if case == name and kind != "images"]
    alone = [ask(engine(name), prepared) for prepared in prompts]
    requests = [make_request(prepared.prompt, str(index)) for index, prepared in enumerate(prompts)]
    tensors = {digest: each for prepared in prompts for digest, each in prepared.tensors.items()}
    caching = make_engine(folder(name), max_num_batched_tokens=100, threads=2)
    assert run(caching, *requests, tensors=tensors) == alone
    again = run(caching, *requests, tensors=tensors)
    assert again == alone
    assert [got.num_cached_tokens for got in again] == [(len(p.prompt.token_ids) - 1) // 32 * 32 for p in prompts]


@pytest.mark.parametrize("name", ["e_series", "dense"])
def test_a_prefix_hit_may_end_inside_an_image_but_never_passes_into_another(folder, prepare, engine, name):
    caching = make_engine(folder(name))
    ask(caching, prepare(name, noise(90, 60), "What is this?"))
    same_image, other_image = prepare(name, noise(90, 60), "Where?"), prepare(name, noise(90, 60, 1), "What is this?")
    hit, miss = ask(caching, same_image), ask(caching, other_image)
    (item,) = same_image.prompt.media
    assert item.start + WINDOW < hit.num_cached_tokens < item.end - 1
    assert miss.num_cached_tokens == 0
    assert (hit, miss) == (ask(engine(name), same_image), ask(engine(name), other_image))


@pytest.mark.parametrize("name", ["e_series", "dense"])
def test_sliding_layers_hold_only_their_window_and_prefixes_still_hit(folder, engine, name):
    caching = make_engine(folder(name), block_size=16, max_num_batched_tokens=32, speculation="off")
    sliding, full = (group.pool for group in caching.kv_cache.groups)
    caching.add(make_request(TEXT_IDS, max_tokens=100))
    held, output = [], []
    while caching.has_work:
        output += [token_id for new in caching.step() for token_id in new.token_ids]
        held.append([pool.num_blocks - pool.num_free for pool in (sliding, full)])
    most_sliding, most_full = np.max(held, axis=0)
    assert most_sliding <= -(-WINDOW // 16) + 1
    assert most_full >= 500 // 16
    # The next turn, and a branch from far behind the window.
    for prompt, num_shared in [(TEXT_IDS + output + [50] * 9, 496), (TEXT_IDS[:150] + [50] * 9, 144)]:
        got = answer(caching, prompt)
        assert got.num_cached_tokens == num_shared
        assert got == answer(engine(name), prompt)


def test_a_prompt_far_longer_than_the_sliding_pool_runs_and_its_next_turn_hits(folder, engine):
    small = make_engine(folder("e_series"), block_size=16, max_num_batched_tokens=32, max_num_seqs=1)
    assert small.kv_cache.groups[0].pool.num_blocks * 16 < len(TEXT_IDS) / 3
    first = answer(small, TEXT_IDS)
    assert first == answer(engine("e_series"), TEXT_IDS)
    next_turn, branch = TEXT_IDS + first.token_ids + [50] * 9, TEXT_IDS[:150] + [50] * 9
    for prompt, num_cached in [(next_turn, 400), (branch, 0)]:  # the branch's window has been evicted
        got = answer(small, prompt)
        assert (got.num_cached_tokens, got) == (num_cached, answer(engine("e_series"), prompt))


def test_requests_with_images_that_are_preempted_keep_their_bits(folder, prepare, engine):
    prompts = [prepare("dense", noise(90, 60, seed), "What is this?") for seed in range(3)]
    requests = [make_request(prepared.prompt, str(index), max_tokens=60) for index, prepared in enumerate(prompts)]
    tensors = {digest: each for prepared in prompts for digest, each in prepared.tensors.items()}
    cramped = make_engine(folder("dense"), kv_cache_memory="500KiB", max_model_len=256, block_size=16)
    assert run(cramped, *requests, tensors=tensors) == run(engine("dense"), *requests, tensors=tensors)
    assert cramped.load().num_preemptions > 0


def test_layers_that_share_their_kv_take_no_pages(engine):
    assert [len(pages) for pages in engine("e_series").executor.pages] == [2, 2]  # of six layers


@pytest.mark.parametrize(("quantization", "limit"), [("int8", 0.1), ("int4", 0.6)])
@pytest.mark.parametrize("name", GEMMA4)
def test_quantized_models_stay_near(prepare, engine, name, quantization, limit):
    prepared = prepare(name, *PROMPTS["image and audio" if name in HEARING else "image"], detail="low")
    rounded, exact = (
        np.array([entry.logprob for entry in ask(each, prepared, prompt_logprobs=0).prompt_logprobs])
        for each in (engine(name, quantization=quantization), engine(name, dtype="float32"))
    )
    # The median, since at a near tie any rounding sends a token to another expert.
    assert 0 < np.median(np.abs(rounded - exact)) < limit


@pytest.mark.parametrize("name", ["dense", "moe"])
def test_a_checkpoint_without_an_audio_tower_refuses_audio(prepare, name):
    with pytest.raises(RequestError, match="takes no audio, only text and image and video") as refusal:
        prepare(name, part(recording(tone(16000), 16000), "audio"))
    assert refusal.value.status == 400


@pytest.mark.parametrize("name", HEARING)
def test_the_shortest_media_are_taken(prepare, engine, name):
    prepared = prepare(name, sound(1), film(1, size=(1, 1)))
    assert [item.num_rows for item in prepared.prompt.media] == [1, 64]
    assert len(ask(engine(name), prepared).token_ids) == 8


@pytest.mark.parametrize("name", HEARING)
def test_audio_is_taken_thirty_seconds_at_a_time(prepare, name):
    for num_samples in (30 * 16000, 30 * 16000 + 1024):  # the second as a codec pads it
        assert prepare(name, sound(num_samples)).prompt.media[0].num_rows == 750
    samples = sound(31 * 16000)["audio"]
    whole = prepare(name, {"type": "audio", "audio": samples})
    in_parts = prepare(name, *({"type": "audio", "audio": piece} for piece in np.split(samples, [30 * 16000])))
    assert_same_media(whole, in_parts)


@pytest.mark.parametrize(
    ("kwargs", "budget"),
    [
        ({}, 140),
        ({"detail": "low"}, 70),
        ({"max_soft_tokens": 560}, 560),
        ({"max_image_tokens": 1120}, 1120),
        ({"max_image_tokens": 500}, 280),
        ({"max_image_tokens": 500, "max_soft_tokens": 70}, 70),
        ({"max_image_tokens": 100, "max_soft_tokens": 1120}, 70),
    ],
)
def test_an_image_fills_its_budget(prepare, kwargs, budget):
    assert prepare("dense", noise(40, 40), **kwargs).prompt.media[0].num_rows == int(budget**0.5) ** 2


@pytest.mark.parametrize(
    ("item", "kwargs", "message"),
    [
        (noise(8, 8), {"max_soft_tokens": 100}, "must be one of 70, 140, 280, 560, 1120"),
        (noise(8, 8), {"max_image_tokens": 69}, "max_image_tokens is 69"),
        (noise(1, 70000), {}, "no side may be longer"),
        (film(40, size=(4, 4)), {"max_soft_tokens": 1120, "max_frames": 40}, "lower max_frames or max_soft_tokens"),
    ],
)
def test_what_cannot_be_taken_is_refused_with_its_cause(prepare, item, kwargs, message):
    with pytest.raises(RequestError, match=message):
        prepare("dense", item, **kwargs)


@pytest.mark.parametrize(
    ("kwargs", "seconds"),
    [({}, [0, 2, 4]), ({"max_frames": 2}, [0, 3]), ({"fps": 1, "max_frames": 32}, range(6)), ({"fps": 0.01}, [0])],
)
def test_the_frames_of_a_file_are_spread_over_it_and_each_is_a_span(prepare, kwargs, seconds):
    video = part(clip([picture(32, 32, seed) for seed in range(12)], fps=2), "video")
    prompt = prepare("dense", video, **kwargs).prompt
    labels = ["".join(TOKENS[i] for i in prompt.token_ids[: start - 1])[-6:] for start, _ in prompt.spans]
    assert labels == [f"00:{second:02}▁" for second in seconds]


def test_ids_made_by_transformers_are_taken_as_they_are(folder, prepare, reference_inputs):
    parts = PROMPTS["image and audio"]
    ids, _ = reference_inputs("unified", *parts)
    data = {"image": parts[0]["image"], "audio": parts[1]["audio"]}
    prepared = asyncio.run(make_builder(folder("unified"), trusted=True).from_token_ids(ids, multi_modal_data=data))
    assert prepared.prompt == prepare("unified", *parts).prompt


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("text_config", {"use_bidirectional_attention": "all"}, "cannot generate text"),
        ("text_config", {"num_kv_shared_layers": 6}, "none of them has its own"),
        ("audio_config", {"attention_context_right": 2}, "attention_context_right 2, which must be 0"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(folder, tmp_path, section, change, message):
    file = shutil.copytree(folder("e_series"), tmp_path / "changed") / "config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {section: config[section] | change}))
    with pytest.raises(StartupError, match=message):
        make_engine(file.parent)
