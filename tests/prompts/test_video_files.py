"""Clips and recordings as phones, cameras and browsers make them."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from skimage import data

from tests.prompts.factories import clip, distance, encoded, numbered_frames, picture, recording, to_hdr, tone
from tests.prompts.test_audio import decode, pcm_wav
from tests.prompts.test_video import open_clip, shown
from whimbrel.core.errors import RequestError
from whimbrel.prompts.media.clips import Excerpt

COFFEE = Image.fromarray(data.coffee()).resize((144, 96))


def one_frame(planes, pixel_format, codec="libx264", options=None, **tags):
    """`planes` is Y, Cb and Cr at full size, and `tags` are set on the encoder."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream(codec, rate=10, options=options or {"crf": "4"})
        stream.height, stream.width = planes.shape[1:]
        stream.pix_fmt = pixel_format
        frame = av.VideoFrame(stream.width, stream.height, pixel_format)
        for plane, values in zip(frame.planes, planes, strict=True):
            values = values[:: stream.height // plane.height, :: stream.width // plane.width]
            np.frombuffer(plane, planes.dtype).reshape(plane.height, -1)[:, : plane.width] = values
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            if hasattr(frame, name):
                setattr(frame, name, value)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return next(open_clip(file.getvalue()).frames_at([0])).image


def to_ycbcr(rgb, red_share, blue_share, bits=8, is_full=False):
    luma = rgb @ [red_share, 1 - red_share - blue_share, blue_share]
    chroma = [(rgb[..., 2] - luma) / (2 - 2 * blue_share), (rgb[..., 0] - luma) / (2 - 2 * red_share)]
    black, luma_range, chroma_range = (0, 255, 255) if is_full else (16, 219, 224)
    planes = np.stack([black + luma_range * luma, *(128 + chroma_range * plane for plane in chroma)])
    return np.rint(planes * 2 ** (bits - 8)).astype(np.uint8 if bits == 8 else np.uint16)


@pytest.mark.parametrize(("curve", "code"), [("pq", 16), ("hlg", 18)])
def test_an_hdr_frame_is_near_its_sdr_picture(curve, code):
    planes = to_ycbcr(to_hdr(COFFEE, curve), 0.2627, 0.0593, bits=10)
    assert distance(one_frame(planes, "yuv420p10le", colorspace=9, color_primaries=9, color_trc=code), COFFEE) < 7
    assert distance(one_frame(planes, "yuv420p10le", colorspace=9), COFFEE) > 14


@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("pixel_format", ["yuv444p", "yuv444p10le"])
def test_the_matrix_and_range_of_hd_are_followed(pixel_format, is_full):
    planes = to_ycbcr(np.asarray(COFFEE) / 255, 0.2126, 0.0722, 10 if "10" in pixel_format else 8, is_full)
    assert distance(one_frame(planes, pixel_format, colorspace=1, color_range=1 + is_full), COFFEE) < 2


def test_an_interlaced_frame_has_no_comb():
    planes = np.full((3, 64, 64), 128, np.uint8)
    planes[0, 1::2] = 30
    assert np.std(one_frame(planes, "yuv420p", options={"x264-params": "tff=1"})) < 3
    assert np.std(one_frame(planes, "yuv420p")) > 40


def test_pixels_that_are_not_square_are_stretched():
    planes = np.full((3, 48, 72), 128, np.uint8)
    assert one_frame(planes, "yuv420p", sample_aspect_ratio=Fraction(4, 3)).size == (96, 48)


def test_a_frame_of_another_shape_is_not_squeezed():
    _, turned = open_clip([picture(40, 20), Image.new("RGB", (20, 40), "white")]).frames_at([0, 1])
    assert turned.image.size == (40, 20) and turned.image.getbbox() == (15, 0, 25, 20)


@pytest.mark.parametrize("format", ["WEBP", "PNG", "AVIF"])
def test_an_animation_is_a_clip(format):
    first, *others = numbered_frames(4)
    opened = open_clip(encoded(first, format, save_all=True, append_images=others, duration=[500, 1000, 200, 300]))
    assert opened.duration == pytest.approx(2) and shown(opened, [0.6, 1.8]) == [(0.5, 1), (1.7, 3)]


def muxed(format, has_video=True, has_cover=False, **options):
    file = io.BytesIO()
    is_webm = format == "webm"
    with av.open(file, "w", format=format, container_options=options) as container:
        pictures = []
        if has_cover:
            pictures.append((container.add_stream("png", rate=10), [picture(256, 256)], "rgb24"))
            pictures[0][0].disposition = av.stream.Disposition.attached_pic
        if has_video:
            stream = container.add_stream("libvpx" if is_webm else "libx264", rate=10)
            pictures.append((stream, numbered_frames(10), "yuv420p"))
        for stream, images, stream.pix_fmt in pictures:
            stream.width, stream.height = images[0].size
        sound = container.add_stream("libopus" if is_webm else "aac", rate=16000, layout="mono")
        for stream, images, _ in pictures:
            for image in [*images, None]:
                container.mux(stream.encode(image and av.VideoFrame.from_image(image)))
        frame = av.AudioFrame.from_ndarray(tone(16000)[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = 16000, 0
        container.mux([*sound.encode(frame), *sound.encode(None)])
    return file.getvalue()


def test_a_browsers_recording_needs_no_duration():
    live = muxed("webm", live="1")
    assert av.open(io.BytesIO(live)).duration is None
    assert shown(open_clip(live), [0.9]) == [(0.9, 9)] and abs(len(decode(live)) - 16000) < 400
    with pytest.raises(RequestError, match="join all chunks"):
        open_clip(live[live.index(b"\x1f\x43\xb6\x75") :])


def test_a_cover_picture_is_not_the_video():
    assert len(open_clip(muxed("mp4", has_cover=True)).times) == 10
    song = muxed("mp4", has_video=False, has_cover=True)
    assert len(decode(song)) >= 16000
    with pytest.raises(RequestError, match="only a cover picture"):
        open_clip(song)


def test_a_download_that_ended_before_its_index_is_named():
    with pytest.raises(RequestError, match="MP4 or MOV, but cut off"):
        open_clip(clip(numbered_frames(10))[:900])
    with pytest.raises(RequestError, match="a recording, but cut off"):
        decode(recording(tone(16000), 16000, "ipod", "aac")[:900])


def test_channels_of_opposite_sign_do_not_cancel():
    stereo = np.stack([tone(16000), -tone(16000)], axis=1)
    for content in (stereo, pcm_wav(stereo, 16000)):
        assert np.abs(decode(content) - tone(16000)).max() < 1e-3


def test_an_excerpt_has_the_frames_of_its_stretch_at_the_size_asked_for():
    whole = open_clip(clip(numbered_frames(40, (64, 32)), g=8))
    excerpt = Excerpt(whole, 1.25, 2, 16, 2**26)
    assert (excerpt.duration, len(excerpt.times)) == (0.75, 8)
    assert shown(excerpt, [0, 0.1, 9]) == [(0, 12), (0.05, 13), (0.65, 19)]
    assert next(excerpt.frames_at([0])).image.size == (32, 16)
    assert Excerpt(whole, 3, 99, None, 2**26).duration == pytest.approx(1)
    for start, end, cause in [(4, 9, "lasts 4.00 seconds"), (2, 2, "not after the start")]:
        with pytest.raises(RequestError, match=cause):
            Excerpt(whole, start, end, None, 2**26)
