"""The path from a content part to a `MediaItem`, shown with a toy family that uses every hook."""

import asyncio
import base64
import io
import itertools
import threading
from dataclasses import replace
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
from msgspec.structs import replace as replace_fields
from PIL import Image

from tests.prompts.factories import (
    Gate,
    assert_same_media,
    byte_tokenizer,
    chat,
    clip,
    data_url,
    encoded,
    make_builder,
    numbered_frames,
    part,
    picture,
    recording,
    tone,
    user,
    with_family,
    write_folder,
)
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.settings import whole_number
from whimbrel.prompts.media import loader, video
from whimbrel.prompts.processors.base import ProcessedItem, Processor
from whimbrel.prompts.settings import PromptSettings

SPECIAL = ("<repo_name>", "<reponame>", "<file_sep>", "<|im_start|>", "<|im_end|>")
ROW = 256  # the first of them
MEDIA = {"image": encoded(picture()), "audio": recording(tone(16000), 16000), "video": clip(numbered_frames(30))}


class Toy(Processor):
    placeholders: ClassVar = {"image": "(picture)", "audio": "<reponame>", "video": "<file_sep>"}
    accepted_kwargs: ClassVar = {"image": {"rows": whole_number(1, 99999)}}
    sample_rate = 8000
    made: ClassVar[list] = []
    gates: ClassVar[dict] = {}  # by an image's width, or "video"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.made, self.gates = Toy.made, Toy.gates  # its own test's, since a thread may outlive that

    def image(self, image, options):
        self.made.append(image.size)
        if image.width in self.gates:
            self.gates[image.width].hold()
        return self._item(np.asarray(image), options.get("rows", 2))

    def audio(self, samples, options):
        return self._item(samples, 2)

    def video(self, clip, options):
        if "video" in self.gates:
            self.made.append("video")
            self.gates["video"].hold()
        return self._item(np.array([frame.seconds for frame in clip.frames_at(self.frame_times(clip, options))]), 2)

    def _item(self, values, num_rows):
        return ProcessedItem([ROW] * num_rows, {"values": values}, ROW, num_rows, notes={"is_whole": values.ndim == 3})

    def place(self, item, modality, index):
        return replace(item, text_before=f"{modality} {index}:")

    def finish(self, prepared, items):
        pairs = zip(prepared.prompt.media, items, strict=True)
        spans = tuple((media.start, media.end) for media, item in pairs if item.notes["is_whole"])
        return replace(prepared, prompt=replace_fields(prepared.prompt, spans=spans))


@pytest.fixture(scope="module")
def toy_folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("toy"), byte_tokenizer(SPECIAL))


@pytest.fixture
def toy(toy_folder, monkeypatch):
    with_family(monkeypatch, Toy, ("image", "audio", "video"))
    monkeypatch.setattr(Toy, "made", [])
    monkeypatch.setattr(Toy, "gates", {})
    yield lambda **settings: make_builder(toy_folder, **settings)
    for gate in Toy.gates.values():
        gate.opened.set()


def sized(width):
    return part(encoded(picture(width, 10)))


def test_a_family_shapes_its_items_and_the_whole_prompt(toy):
    builder = toy()
    parts = [part(MEDIA[modality], modality) for modality in ("image", "audio", "video", "image")]
    prepared = chat(builder, user("(picture)", *parts))
    first, audio, video, second = prepared.prompt.media
    rows = "<repo_name>" * 2
    assert f"user\n(picture)\nimage 0:{rows}\naudio 0:{rows}\nvideo 0:{rows}\nimage 1:{rows}<|im_end|>" in (
        builder.backend.decode(prepared.prompt.token_ids, False)
    )
    assert prepared.prompt.spans == ((first.start, first.end), (second.start, second.end))
    assert first.digest == second.digest and len(Toy.made) == 1
    assert prepared.tensors[audio.digest]["values"].shape == (8000,)
    assert prepared.tensors[video.digest]["values"].round(3).tolist() == [0, 1.4, 2.9]


@pytest.mark.parametrize("modality", MEDIA)
def test_every_spelling_of_a_part_gives_the_same_item(toy, modality):
    builder, url = toy(), data_url(MEDIA[modality])
    parts = [
        {"type": kind, key: source}
        for kind in (modality, f"{modality}_url", f"input_{modality}")
        for key in ("url", f"{modality}_url", modality)
        for source in (url, {"url": url})
    ]
    bare = {"data": base64.b64encode(MEDIA[modality]).decode(), "format": "wav"}
    parts += [{"type": f"input_{modality}", f"input_{modality}": bare}, {f"{modality}_url": url}]
    assert len({item.digest for item in chat(builder, user(*parts)).prompt.media}) == 1


def test_the_offline_api_takes_objects_and_paths(toy, tmp_path):
    builder = toy(trusted=True)
    (tmp_path / "a.png").write_bytes(MEDIA["image"])
    sources = [picture(), np.asarray(picture()), MEDIA["image"], tmp_path / "a.png", Image.open(tmp_path / "a.png")]
    parts = [{"type": "image", "image": source} for source in [*sources, {"image_path": str(tmp_path / "a.png")}]]
    prepared = chat(builder, user(*parts))
    assert all(np.array_equal(tensors["values"], picture()) for tensors in prepared.tensors.values())
    data = {"audio": [(tone(16000), 16000), tone(8000)], "video": np.stack(numbered_frames(3))}
    prepared = asyncio.run(builder.from_text("<reponame><file_sep><reponame>", multi_modal_data=data))
    assert [len(prepared.tensors[item.digest]["values"]) for item in prepared.prompt.media] == [8000, 3, 8000]


def test_a_thousand_tiny_images_have_a_thousand_full_digests(toy):
    images = [part(encoded(Image.new("RGB", (1, 1), (at % 256, at // 256, 0)))) for at in range(1000)]
    digests = {item.digest for item in chat(toy(), user(*images)).prompt.media}
    assert len(digests) == 1000 and {len(digest) for digest in digests} == {64}


def test_a_digest_covers_the_options_that_shape_the_item_and_no_others(toy):
    builder = toy()

    def digest(kwargs=None, **options):
        return chat(builder, user(part(MEDIA["image"], **options)), mm_processor_kwargs=kwargs).prompt.media[0].digest

    assert digest() == digest(detail="auto") == digest(detail="high") == digest({"fps": 3})
    assert len({digest(), digest(detail="low"), digest({"rows": 3}), digest({"max_image_tokens": 9})}) == 4


def paged(*widths):
    first, *others = (picture(width, 10) for width in widths)
    return encoded(first, "TIFF", save_all=True, append_images=others)


def test_the_pages_of_a_file_stand_as_if_each_were_a_part(toy):
    builder = toy(trusted=True)
    prepared = chat(builder, user("Read", part(paged(20, 21, 22)), sized(23)))
    assert_same_media(prepared, chat(builder, user("Read", *map(sized, (20, 21, 22, 23)))))
    assert len({item.digest for item in prepared.prompt.media}) == 4
    media = {"multi_modal_data": {"image": [paged(20, 21, 22), picture(23, 10)]}}
    assert_same_media(prepared, asyncio.run(builder.from_text(prepared.text, **media)))
    assert_same_media(prepared, asyncio.run(builder.from_token_ids(builder.backend.encode(prepared.text).ids, **media)))


def test_pages_count_against_the_limits(toy):
    for parts in ([part(paged(1, 2, 3, 4))], [part(paged(1, 2)), part(paged(3, 4))]):
        with pytest.raises(RequestError, match=r"more than 3 image items \(--limit-mm-per-prompt"):
            chat(toy(limit_mm_per_prompt="image=3"), user(*parts))
    Toy.made.clear()
    with pytest.raises(RequestError, match="first 2 pages"):
        chat(toy(), user(part(paged(*range(1, 50)))), mm_processor_kwargs={"rows": 5000})
    assert len(Toy.made) == 3


@pytest.mark.parametrize("count", [1, 3])
def test_a_list_of_frames_in_a_data_url_is_a_video(toy, count):
    frames = [base64.b64encode(encoded(frame, "JPEG")).decode() for frame in numbered_frames(count)]
    prepared = chat(toy(), user(part(f"data:video/jpeg;base64,{','.join(frames)}", "video")))
    assert prepared.tensors[prepared.prompt.media[0].digest]["values"].tolist() == list(range(count))


def test_a_part_may_name_a_stretch_of_a_video_or_frames_of_an_animation(toy):
    prepared = chat(toy(), user(part(MEDIA["video"], "video", start_time=1, end_time=2, size=8, fps=2)))
    assert prepared.tensors[prepared.prompt.media[0].digest]["values"].round(3).tolist() == [0, 0.9]
    first, *others = numbered_frames(5)
    animation = encoded(first, "GIF", save_all=True, append_images=others)
    assert len(chat(toy(), user(part(animation, max_frames=3))).prompt.media) == 3


def test_bare_base64_is_read_as_a_data_url(toy):
    for content in (MEDIA["image"], encoded(picture(), "JPEG"), encoded(picture(), "BMP")):
        bare, usual = chat(toy(), user(part(base64.b64encode(content).decode()), part(content))).prompt.media
        assert bare.digest == usual.digest


def test_a_salt_separates_items(toy):
    builder = toy()
    digests = [chat(builder, user(sized(20)), cache_salt=salt).prompt.media[0].digest for salt in (None, "a", "b", "a")]
    assert len(set(digests)) == len(Toy.made) == 3


def test_a_file_that_changes_while_it_is_decoded_harms_no_other_request(toy, tmp_path):
    builder, gate = toy(trusted=True), Toy.gates.setdefault(20, Gate())
    (tmp_path / "a.png").write_bytes(encoded(picture(20, 10)))

    async def run():
        of_file = asyncio.create_task(builder.from_messages(user(part(str(tmp_path / "a.png")))))
        await asyncio.to_thread(gate.reached.wait, 120)
        of_bytes = asyncio.create_task(builder.from_messages(user(sized(20))))
        while len(Toy.made) < 2:
            await asyncio.sleep(0.001)
        (tmp_path / "a.png").write_bytes(b"other")
        gate.opened.set()
        return await asyncio.gather(of_file, of_bytes, return_exceptions=True)

    failure, prepared = asyncio.run(run())
    assert "changed while it was read" in str(failure) and len(prepared.prompt.media) == 1


def test_one_open_file_may_stand_in_many_parts(toy):
    file = encoded(Image.effect_noise((400, 400), 50))
    for source in (io.BytesIO(file), Image.open(io.BytesIO(file))):
        prepared = chat(toy(trusted=True), user(*[{"type": "image", "image": source}] * 8))
        assert len(prepared.tensors) == 1


def test_an_item_seen_before_is_not_decoded_again_until_it_is_evicted(toy):
    builder = toy(processor_cache_memory=2000)  # two of these images
    for at, width in enumerate([20, 21, 20, 22, 20, 21]):
        chat(builder, user("words " * at, sized(width)))
    assert [width for width, _ in Toy.made] == [20, 21, 22, 21]


def test_requests_share_an_item_in_the_making_and_outlive_each_other(toy):
    builder, gate = toy(), Toy.gates.setdefault(20, Gate())

    async def run():
        await builder.from_messages(user(sized(21)))
        requests = [asyncio.create_task(builder.from_messages(user(sized(20))))]
        await asyncio.to_thread(gate.reached.wait, 120)
        requests += [asyncio.create_task(builder.from_messages(user(sized(20)))) for _ in range(5)]
        # Neither text, nor a known item, nor a new one waits for the slow one.
        for content in ("hi", sized(21), sized(22)):
            await builder.from_messages(user(content))
        requests.pop(0).cancel()
        await asyncio.sleep(0)
        gate.opened.set()
        return await asyncio.gather(*requests)

    assert len({prepared.prompt.media for prepared in asyncio.run(run())}) == 1
    assert [width for width, _ in Toy.made] == [21, 20, 22]


def test_a_bad_item_is_named_and_harms_no_other_request(toy):
    builder = toy()

    async def run():
        good, bad = user(sized(20)), user(sized(20), "and", part(b"junk"))
        return await asyncio.gather(*map(builder.from_messages, (bad, good, bad)), return_exceptions=True)

    first, good, second = asyncio.run(run())
    assert (first.status, first.param) == (second.status, second.param) == (400, "messages[0].content[2]")
    assert len(good.prompt.media) == 1


def test_processing_stops_once_the_media_cannot_fit_the_context(toy):
    with pytest.raises(RequestError, match="context is 8192 tokens"):
        chat(toy(), user(*map(sized, range(1, 100))), mm_processor_kwargs={"rows": 5000})
    assert len(Toy.made) <= 5


def clips(count):
    """The same frames under other digests."""
    return [part(MEDIA["video"], "video", max_frames=3 + at) for at in range(count)]


def test_clips_hold_up_no_image_and_one_prompt_leaves_threads_for_others(toy, monkeypatch):
    monkeypatch.setattr(loader, "_NUM_THREADS", 2)
    builder, gate = toy(), Toy.gates.setdefault("video", Gate())

    async def run():
        held = [asyncio.create_task(builder.from_messages(user(*clips(4))))]
        await asyncio.to_thread(gate.reached.wait, 120)
        await builder.from_messages(user(part(MEDIA["audio"], "audio")))
        held.append(asyncio.create_task(builder.from_messages(user(clips(5)[-1]))))
        while Toy.made.count("video") < 2:
            await asyncio.sleep(0.001)
        await builder.from_messages(user(sized(20)))
        assert not any(task.done() for task in held)
        gate.opened.set()
        return await asyncio.gather(*held)

    assert [len(prepared.prompt.media) for prepared in asyncio.run(run())] == [4, 1]


def test_a_clip_that_nobody_waits_for_is_not_decoded_and_can_be_asked_for_again(toy, monkeypatch):
    monkeypatch.setattr(loader, "_NUM_THREADS", 2)
    builder, gate = toy(), Toy.gates.setdefault("video", Gate())
    decoded, decode, ended, process = [], video.decode, threading.Event(), loader.MediaLoader._process

    def watched(*arguments):
        try:
            return process(*arguments)
        finally:
            ended.set()

    monkeypatch.setattr(loader.MediaLoader, "_process", watched)
    monkeypatch.setattr(video, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))

    async def leave():
        request = asyncio.create_task(builder.from_messages(user(*clips(1))))
        await asyncio.to_thread(gate.reached.wait, 120)
        request.cancel()

    asyncio.run(leave())
    gate.opened.set()
    assert ended.wait(120) and not decoded
    assert len(chat(builder, user(*clips(1))).prompt.media) == 1 and decoded


@pytest.mark.parametrize(
    ("parts", "most", "state"),
    [([sized(20)] * 40, 2000, "as sent"), ([sized(width) for width in (200, 201, 202)], 15_000, "once processed")],
)
def test_the_bytes_of_a_prompts_media_are_capped_together(toy, parts, most, state):
    builder = toy(max_request_media_bytes=most)
    assert len(chat(builder, user(*parts[:2])).prompt.media) == 2
    with pytest.raises(RequestError, match=rf"more than {most} bytes {state} \(--max-request-media-bytes"):
        chat(builder, user(*parts))


@pytest.mark.parametrize("parts", [clips(1), [part(MEDIA["audio"], "audio")], list(map(sized, range(1, 30)))])
def test_decoding_time_is_capped_within_an_item_and_over_all_of_them(toy, monkeypatch, parts):
    clock = SimpleNamespace(thread_time=itertools.count().__next__)  # a second goes by at each look
    monkeypatch.setattr(loader, "time", clock)
    with pytest.raises(RequestError, match=r"more than 2 seconds to decode \(--max-decode-seconds"):
        chat(toy(max_decode_seconds=2), user(*parts))
    assert len(Toy.made) < 10


def test_the_count_of_items_has_a_default_cap(toy):
    with pytest.raises(RequestError, match="2049 image items, and --limit-mm-per-prompt allows 2048"):
        chat(toy(), user(*[sized(1)] * 2049))


@pytest.mark.parametrize(
    ("parts", "kwargs", "cause"),
    [
        ([sized(1), sized(2)], None, "2 image items, and --limit-mm-per-prompt allows 1"),
        ([part(MEDIA["audio"], "audio")], None, "allows 0"),
        ([part(MEDIA["image"], detail="tiny")], None, "must be one of auto, low, high"),
        ([part(MEDIA["video"], "video", fps=10**400)], None, "fps"),
        ([sized(1)], {"rows": 0}, "rows in mm_processor_kwargs must be"),
        ([sized(1)], {"columns": 1}, "'columns'; this model takes detail, fps, max_frames, max_image_tokens, rows"),
        ([sized(1)], [], "must be an object"),
    ],
)
def test_limits_and_options_are_checked_before_any_work(toy, parts, kwargs, cause):
    with pytest.raises(RequestError, match=cause):
        chat(toy(limit_mm_per_prompt="image=1,audio=0"), user(*parts), mm_processor_kwargs=kwargs)
    assert Toy.made == []


@pytest.mark.parametrize("modality", ["audio", "video"])
def test_a_modality_that_the_model_lacks_is_refused(image_builder, modality):
    with pytest.raises(RequestError, match=f"takes no {modality}, only text and image"):
        chat(image_builder, user(part(MEDIA[modality], modality)))


def test_limits_read_in_both_of_vllms_forms():
    for value in ("image=4, video=0", '{"image": 4, "video": 0}', {"image": 4, "video": 0}):
        assert PromptSettings(limit_mm_per_prompt=value).limit_mm_per_prompt == {"image": 4, "video": 0}
    for value in ("4", "photo=4", "image=-1", '{"image"'):
        with pytest.raises(StartupError, match="--limit-mm-per-prompt must give counts"):
            PromptSettings(limit_mm_per_prompt=value)
