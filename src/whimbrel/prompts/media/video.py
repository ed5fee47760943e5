"""Open a video, and decode the frames of an encoded one with FFmpeg."""

from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from PIL import Image

from whimbrel.core.errors import RequestError
from whimbrel.prompts.media.cache import Check
from whimbrel.prompts.media.clips import AnimationClip, Clip, GivenClip
from whimbrel.prompts.media.colors import apply_codes, to_rgb
from whimbrel.prompts.media.containers import decode, open_stream, packets
from whimbrel.prompts.media.image_files import check_pixels
from whimbrel.prompts.media.images import with_square_pixels
from whimbrel.prompts.media.sources import check_seconds, head_of, is_encoded

# Frames may share a time, so the limit on seconds does not bound their number.
_MAX_FRAMES = 1_000_000  # or, if that is more, the longest clip's at this rate:
_MAX_FPS = 240
# The signs of a display matrix's upper left 2x2, and what it asks for.
_TURNS = {
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


def open_clip(content: Any, max_pixels: int, max_seconds: float, default_fps: float, check: Check) -> Clip:
    """`content` is encoded, or frames that follow each other at `default_fps`, or (frames, metadata) as in vLLM."""
    if not is_encoded(content):
        return GivenClip(content, max_pixels, default_fps)
    if head_of(content)[8:12] == b"WEBP":
        return AnimationClip(content, max_pixels, max_seconds, check)
    return _EncodedClip(content, max_pixels, max_seconds, check)


class _EncodedClip(Clip):
    """The packets are read once, undecoded, for their times; no count or duration in a header is believed."""

    def __init__(self, content: Any, max_pixels: int, max_seconds: float, check: Check) -> None:
        self._content = content
        self._check = check
        self._max_pixels = max_pixels
        stamps = array("d")  # in ticks of the stream's time base
        self._keys: dict[float, int] = {}  # a key frame's stamp, and the number of its packet
        with open_stream(content, "video", max_pixels) as stream:
            if stream.width:
                check_pixels(stream.width, stream.height, max_pixels)
            time_base = stream.time_base or 1
            tick = float(time_base)
            usual_gap = 1 / float(stream.guessed_rate or stream.average_rate or 25)
            last_stamp, last_gap = -np.inf, 0.0
            # Without stamps, frames are told apart by counting. AVI stores none, so FFmpeg's are guesses.
            self._is_stamped = stream.container.format.name != "avi"
            for number, packet in enumerate(packets(stream, check)):
                if number >= max(_MAX_FRAMES, _MAX_FPS * max_seconds):
                    raise RequestError(f"The video has more than {number} frames (--max-media-seconds).")
                self._is_stamped &= packet.pts is not None
                stamp = packet.pts if self._is_stamped else packet.dts
                if stamp is None:
                    stamp = stamps[-1] + usual_gap / tick if stamps else 0
                if packet.is_keyframe:
                    self._keys[stamp] = number
                if not packet.is_discard:  # an edit list hides it
                    stamps.append(stamp)
                    check_seconds((stamp - stamps[0]) * tick, max_seconds)
                    if stamp >= last_stamp:
                        last_stamp, last_gap = stamp, (packet.duration or 0) * tick
        if not stamps:
            raise _no_frames(max_pixels)
        self._stamps = np.sort(stamps)
        self._key_stamps = sorted(self._keys) if self._is_stamped else []
        # Rounded once, as number / fps is: a model that is told times in words would show the last bit.
        self.times = (self._stamps - self._stamps[0]) * time_base.numerator / time_base.denominator
        check_seconds(self.times[-1], max_seconds)
        self.duration = float(self.times[-1]) + min(last_gap if last_gap > 0 else usual_gap, max_seconds)

    def _frames(self, numbers: list[int]) -> Iterator[tuple[int, Image.Image]]:
        wanted = deque(numbers)
        given = -1
        for may_skip in (True, False):
            latest = None
            with open_stream(self._content, "video", self._max_pixels) as stream:
                for latest in self._decode(stream, wanted if may_skip else None):
                    number, frame = latest
                    if number >= wanted[0]:
                        while wanted and wanted[0] <= number:
                            wanted.popleft()
                        yield (given := number), self._to_image(frame, stream)
                        if not wanted:
                            return
                # The end is broken, so the last good frame stands in for it, unless we may have skipped that.
                key = self._key_before(wanted[0]) if may_skip else None
                if latest and (key is None or self._stamps[latest[0]] >= key):
                    if latest[0] > given:
                        yield latest[0], self._to_image(latest[1], stream)
                    return
        if given < 0:
            raise _no_frames(self._max_pixels)

    def _key_before(self, number: int) -> float | None:
        """The stamp of the key frame from which this frame can be decoded."""
        at = bisect_right(self._key_stamps, self._stamps[number])
        return self._key_stamps[at - 1] if at else None

    def _decode(self, stream: Any, wanted: deque[int] | None) -> Iterator[tuple[int, Any]]:
        """Numbered frames. With `wanted`, packets before the key frame that its first one needs are passed over."""
        stream.codec_context.thread_count = 1  # items are decoded side by side, and the cores are the engine's
        count = 0
        has_skipped = False
        for at, packet in enumerate(chain(packets(stream, self._check), [None])):
            key = self._key_before(wanted[0]) if wanted else None
            # The first packet is always decoded, as it may hold the parameters of the whole stream.
            if key is not None and 0 < at < self._keys[key]:
                has_skipped = True
                continue
            if has_skipped:
                stream.codec_context.flush_buffers()
                has_skipped = False
            for frame in decode(stream, packet):
                is_stamped = self._is_stamped and frame.pts is not None
                number = int(np.searchsorted(self._stamps, frame.pts, side="right")) - 1 if is_stamped else count
                count += 1
                yield min(max(number, 0), len(self.times) - 1), frame

    def _to_image(self, frame: Any, stream: Any) -> Image.Image:
        check_pixels(frame.width, frame.height, self._max_pixels)
        has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        pixels = frame.to_ndarray(format="rgba" if has_alpha else "rgb24", threads=1)
        if frame.interlaced_frame:  # its two fields show different moments, so one is taken
            image = Image.fromarray(np.ascontiguousarray(pixels[::2])).resize((frame.width, frame.height))
        else:
            image = Image.fromarray(pixels)
        image = apply_codes(to_rgb(image), frame.color_primaries, frame.color_trc)
        image = with_square_pixels(image, float(stream.sample_aspect_ratio or 1), self._max_pixels)
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
            corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
            signs = tuple(np.rint(corner / max(np.abs(corner).max(), 1)).astype(int).tolist())
            if signs in _TURNS:
                image = image.transpose(_TURNS[signs])
        return image


def _no_frames(max_pixels: int) -> RequestError:
    return RequestError(
        f"No frame of the video can be decoded: it is damaged, or over {max_pixels} pixels (--max-image-pixels)."
    )
