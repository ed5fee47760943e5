"""MiniCPM-V and MiniCPM-o against answers recorded from the authors' `chat` and `forward` (transformers 4.51.3).

The code of V 4.0 was not to be had, so its answers are from that of V 2.6 around transformers' Llama. Those of o 2.6
are from its own model and processor, with the vision files of V 2.6 and the config and tokenizer classes of o 4.5.
"""

import asyncio
from functools import cache

import numpy as np
import pytest

from tests.models import tiny_minicpm
from tests.models.image_families import builder, make_engine
from tests.models.oracle import EXACT
from tests.models.recorded import (
    answers,
    ask,
    assert_same_bits,
    audio,
    chat,
    image,
    picture,
    prepare,
    prompt_errors,
    video,
    worst_error,
)
from tests.models.tiny_minicpm import CASES, CASES_OF, LONGROPE, clip
from whimbrel.core.errors import RequestError, StartupError


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: tiny_minicpm.write(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def engine_of(folder_of):
    return cache(lambda name: make_engine(folder_of(name), dtype="float32", max_num_batched_tokens=32))


def prepare_case(folder, case):
    return prepare(folder, CASES[case][0], **CASES[case][1])


def error_of(engine, folder, name, case):
    return worst_error(engine, prepare_case(folder, case), answers("minicpm")[f"{name} {case}"])


def rows_of(folder, part, **kwargs):
    return prepare(folder, chat(part), **kwargs).prompt.media[0].num_rows


@pytest.mark.parametrize(("name", "case"), [(name, case) for name, cases in CASES_OF.items() for case in cases])
def test_prompt_and_logprobs_match_the_authors_code(engine_of, folder_of, name, case):
    assert error_of(engine_of(name), folder_of(name), name, case) < EXACT


def test_the_reference_ops_match_too(folder_of):
    engine = make_engine(folder_of("o4.5"), device="reference", dtype="float32")
    assert error_of(engine, folder_of("o4.5"), "o4.5", "image_and_audio") < EXACT


@pytest.mark.parametrize(("name", "last_case"), [("v4.5", "video_packs"), ("o2.6", "image_and_audio")])
def test_cached_and_batched_prompts_give_the_same_bits(folder_of, name, last_case):
    assert_same_bits(folder_of(name), [prepare_case(folder_of(name), case) for case in ("text", "images", last_case)])


@pytest.mark.parametrize(("quantization", "tolerance"), [("int8", 0.1), ("int4", 0.5)])
def test_quantized_weights_stay_near(folder_of, quantization, tolerance):
    engine = make_engine(folder_of("o2.6"), quantization=quantization)
    got = ask(engine, prepare_case(folder_of("o2.6"), "image_and_audio"), prompt_logprobs=0)
    assert prompt_errors(got, answers("minicpm")["o2.6 image_and_audio"]).mean() < tolerance


@pytest.mark.parametrize("name", ["o2.6", "o4.5"])
@pytest.mark.parametrize(
    "part",
    [image(1, 1), image(499, 1), image(1, 499), video([picture(1, 1)], 30), *map(audio, (1, 320, 321, 1280, 1281))],
)
def test_odd_media_are_answered(engine_of, folder_of, name, part):
    prepared = prepare(folder_of(name), chat(part))
    assert prepared.prompt.media[0].num_rows > 0
    assert np.isfinite([entry.logprob for entry in ask(engine_of(name), prepared, max_tokens=2).logprobs]).all()


@pytest.mark.parametrize(
    ("name", "part", "kwargs", "cause"),
    [
        ("v2.6", image(1, 2000), {}, "1x2000"),
        ("v2.6", image(50, 50), {"max_image_tokens": 11}, "12 tokens or more"),
        ("v2.6", clip(2, fps=1), {"force_packing": 2}, "force_packing"),
        ("v4.5", video([picture(400, 400)] * 200, 3), {"max_slice_nums": 9}, "max_slice_nums"),
        ("v4.5", audio(1000), {}, "no audio"),
        ("o2.6", {"type": "audio", "audio": np.zeros(16_000 * 170, np.float32)}, {}, "4250 tokens"),
    ],
)
def test_what_cannot_be_taken_is_refused_with_its_cause(folder_of, name, part, kwargs, cause):
    with pytest.raises(RequestError, match=cause):
        prepare(folder_of(name), chat(part), **kwargs)


def test_an_image_gives_up_slices_to_fit_a_budget(folder_of):
    budgets = [{}, {"max_image_tokens": 60}, {"max_image_tokens": 35}, {"detail": "low"}]
    assert [rows_of(folder_of("v2.6"), image(400, 400), **budget) for budget in budgets] == [120, 60, 12, 12]


def test_a_long_clip_is_thinned_and_by_version_4_5_packed(folder_of):
    minute_and_a_half = video([picture(8, 8)] * 270, 3)
    assert rows_of(folder_of("v2.6"), minute_and_a_half) == 64 * 12
    assert rows_of(folder_of("v4.5"), minute_and_a_half) == 270 // 2 * 12


def test_typed_markers_stay_text(folder_of):
    typed = {"type": "text", "text": "(<image>./</image>) <unk> <slice>"}
    prompt = prepare(folder_of("v2.6"), chat(typed, image(50, 50))).prompt
    assert prompt.token_ids.count(prompt.media[0].placeholder_id) == 12


def test_a_raw_prompt_with_audio_gains_no_opening(folder_of):
    prompts = builder(folder_of("o4.5"))
    prepared = asyncio.run(prompts.from_text("<audio>./</audio>Hm", multi_modal_data={"audio": audio(1600)["audio"]}))
    text = prompts.backend.decode(prepared.prompt.token_ids, skip_special_tokens=False)
    assert text == "<|audio_start|><unk><|audio_end|>Hm"


def test_a_tower_that_the_config_turns_off_takes_nothing(tmp_path):
    folder = tiny_minicpm.write("o2.6", tmp_path, init_audio=False)
    assert error_of(make_engine(folder, dtype="float32"), folder, "o2.6", "image") < EXACT
    with pytest.raises(RequestError, match="no audio"):
        prepare(folder, chat(audio(1000)))


def test_the_context_ends_where_longrope_would_change_its_factors(tmp_path):
    rope = LONGROPE | {"long_factor": [4.0] * 16, "original_max_position_embeddings": 512}
    assert make_engine(tiny_minicpm.write("v4.0", tmp_path, rope_scaling=rope)).info.max_model_len == 512


@pytest.mark.parametrize("change", [{"version": 2.5}, {"scale_emb": 12}, {"use_sliding_window": True}])
def test_another_architecture_is_refused_by_name(tmp_path, change):
    with pytest.raises(StartupError, match=next(iter(change))):
        make_engine(tiny_minicpm.write("v2.6", tmp_path, **change))
