import weakref
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from tests.prompts.factories import clip, distance, encoded, frame_number, numbered_frames, picture, recording, tone
from whimbrel.core.errors import RequestError
from whimbrel.prompts.media import video
from whimbrel.prompts.media.audio import decode_audio


def open_clip(content, max_pixels=2**26, max_seconds=3600):
    return video.open_clip(content, max_pixels, max_seconds, default_fps=2, check=lambda: None)


def shown(opened, seconds):
    return [(round(frame.seconds, 3), frame_number(frame.image)) for frame in opened.frames_at(seconds)]


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "png"),
        ("matroska", "libx264"),  # has no frame count in its header
        ("webm", "libvpx-vp9"),
        ("avi", "mjpeg"),
        ("avi", "libx264"),
        ("mpegts", "libx264"),  # does not start at 0
        ("h264", "libx264"),  # has no timestamps
    ],
)
def test_frames_are_picked_by_time_in_every_container(format, codec):
    opened = open_clip(clip(numbered_frames(40), format=format, codec=codec, g=8))
    assert (len(opened.times), round(opened.duration, 3), round(opened.fps, 3)) == (40, 4, 10)
    assert shown(opened, [0, 0.75, 0.8, 0.81, 3.1, 99]) == [(0, 0), (0.7, 7), (0.8, 8), (3.1, 31), (3.9, 39)]


@pytest.mark.parametrize("options", [{"g": 12}, {"x264-params": "keyint=12:open-gop=1:bframes=3:b-adapt=0"}])
def test_skipping_to_a_key_frame_gives_the_pixels_of_a_full_decoding(options):
    scene = picture(256, 48)
    opened = open_clip(clip([scene.crop((3 * at, 0, 3 * at + 64, 48)) for at in range(50)], **options))
    every = [frame.image for frame in opened.frames_at(opened.times)]
    assert len(every) == 50
    for number, seconds in enumerate(opened.times):
        assert distance(next(opened.frames_at([seconds])).image, every[number]) == 0


def test_a_long_clip_costs_the_frames_that_are_picked(monkeypatch):
    opened = open_clip(clip(numbered_frames(1000), g=10, preset="ultrafast"))
    decoded, decode = [], video.decode
    monkeypatch.setattr(video, "decode", lambda stream, packet: decoded.append(1) or decode(stream, packet))
    earlier = []
    for frame in opened.frames_at([0, 30.5, 60.5, 90.5]):
        assert not any(image() for image in earlier)
        earlier.append(weakref.ref(frame.image))
    assert len(earlier) == 4 and len(decoded) < 40


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_variable_rate_is_read_from_the_timestamps(format):
    opened = open_clip(clip(numbered_frames(3), times=[0, 0.1, 5], format=format, bf=0))
    assert 5 < opened.duration < 10
    assert shown(opened, [0, 1, 4.9]) == [(0, 0), (0.1, 1)]
    assert shown(opened, [5]) == [(5, 2)]


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_turned_upright(degrees, mirror):
    stored = picture(64, 32)
    upright = stored.rotate(degrees, expand=True)
    upright = upright.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirror else upright
    frames = list(open_clip(clip([stored] * 2, turn=(degrees, mirror))).frames_at([0, 1]))
    assert len(frames) == 2 and all(distance(frame.image, upright) < 5 for frame in frames)


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_one_frame_is_a_clip(format):
    opened = open_clip(clip(numbered_frames(8)[7:], format=format))
    assert opened.duration > 0 and shown(opened, [0, 1, 2]) == [(0, 7)]


def test_an_animated_gif_is_a_clip():
    first, *others = numbered_frames(5)
    opened = open_clip(encoded(first, "GIF", save_all=True, append_images=others, duration=500))
    assert opened.duration == 2.5 and shown(opened, [0.6, 2]) == [(0.5, 1), (2, 4)]


@pytest.mark.parametrize("count", [0, 10**6])
def test_the_headers_frame_count_is_not_believed(count):
    data = bytearray(clip(numbered_frames(10), format="avi", codec="mjpeg"))
    for chunk, offset in ((b"avih", 24), (b"strh", 40)):
        at = data.index(chunk) + offset
        data[at : at + 4] = count.to_bytes(4, "little")
    opened = open_clip(bytes(data))
    assert round(opened.duration, 3) == 1 and shown(opened, [0.9]) == [(0.9, 9)]


def test_a_broken_frame_gives_way_to_one_that_decodes():
    opened = open_clip(clip(numbered_frames(10), format="mov", codec="png", spoil={4, 9}))
    assert shown(opened, [0, 0.4]) == [(0, 0), (0.5, 5)]
    assert shown(opened, [0.9]) == [(0.8, 8)]


def test_a_file_that_was_cut_off_gives_what_is_there():
    data = clip([picture(64, 64, seed) for seed in range(20)], format="matroska", codec="mjpeg")
    opened = open_clip(data[: len(data) // 2])
    assert 5 < len(list(opened.frames_at(opened.times))) < 15


def test_frames_that_are_given_follow_each_other_at_the_rate_asked_for():
    frames = numbered_frames(4)
    for content in (frames, np.stack(frames), np.stack(frames).transpose(0, 3, 1, 2)):
        assert shown(open_clip(content), [0, 1]) == [(0, 0), (1, 2)]
    opened = open_clip((frames, {"fps": 10, "frames_indices": [0, 10, 20, 90]}))
    assert shown(opened, [5, 9]) == [(2, 2), (9, 3)]


@pytest.mark.parametrize(
    ("content", "caps", "cause"),
    [
        (b"not a clip", {}, "Send MP4"),
        (recording(tone(8000), 8000), {}, "no video track"),
        (clip(numbered_frames(3), format="mov", codec="png", spoil={0, 1, 2}), {}, "No frame"),
        (clip(numbered_frames(2), times=[0, 5000]), {}, "--max-media-seconds"),
        (clip(numbered_frames(2)), {"max_pixels": 1000}, "--max-image-pixels"),
        (clip(numbered_frames(1, (1024, 1024)), format="h264"), {"max_pixels": 1000}, "--max-image-pixels"),
        ([], {}, "list of images"),
        ((numbered_frames(2), {"fps": -1}), {}, "positive fps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_clip_is_refused_with_the_cause(content, caps, cause):
    with pytest.raises(RequestError, match=cause):
        shown(open_clip(content, **caps), [0])


def test_frames_are_capped_even_if_they_take_no_time(monkeypatch):
    monkeypatch.setattr(video, "_MAX_FRAMES", 5)
    content = clip(numbered_frames(10), fps=1000, format="mov", codec="png")
    assert len(open_clip(content, max_seconds=1).times) == 10
    with pytest.raises(RequestError, match=r"more than 5 frames \(--max-media-seconds"):
        open_clip(content, max_seconds=0.02)


def test_damage_anywhere_in_a_file_is_a_request_error_or_harmless():
    rng = np.random.default_rng(0)
    clips = [clip(numbered_frames(6), format=format) for format in ("mp4", "matroska", "avi", "mpegts")]
    recordings = [recording(tone(16000, 0.2), 16000, *kind) for kind in (("wav",), ("mp4", "aac"), ("ogg", "libopus"))]
    num_read = 0
    for data in clips + recordings:
        for _ in range(30):
            damaged = np.frombuffer(data, np.uint8).copy()
            damaged[rng.integers(0, min(len(data), 2000), 4)] = rng.integers(0, 256, 4)
            with suppress(RequestError):
                if data in clips:
                    assert shown(open_clip(damaged.tobytes()), [0, 0.3, 9])
                else:
                    assert len(decode_audio(damaged.tobytes(), 16000, 60, lambda: None))
                num_read += 1
    assert num_read > 100
