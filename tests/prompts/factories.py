"""Small media, messages and builders for the tests of this package."""

import asyncio
import base64
import io
import json
import threading
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.prompts.builder import PromptBuilder
from whimbrel.prompts.settings import PromptSettings

ONE_TILE = {"do_image_splitting": False}
TURN = "{%% for m in messages %%}<|im_start|>{{ m.role }}\n%s<|im_end|>\n{%% endfor %%}"
STRINGS = TURN % "{{ m.content }}"


def byte_tokenizer(special=("<|im_start|>", "<|im_end|>"), ordinary=("<think>", "</think>"), merges=()):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, list(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(ordinary))
    return tokenizer


def write_folder(folder, tokenizer):
    """All of a text model that a builder reads."""
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "max_position_embeddings": 8192}))
    (folder / "chat_template.jinja").write_text(STRINGS)
    return folder


def added_tokens(builder, prepared):
    added = builder.backend.get_added_tokens_decoder()
    return [added[id_].content for id_ in prepared.prompt.token_ids if id_ in added]


def call(name, arguments):
    return {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}


def make_builder(folder, trusted=False, **settings):
    return PromptBuilder(open_checkpoint(str(folder)), PromptSettings(**settings), trusted=trusted)


def chat(builder, messages, **options):
    return asyncio.run(builder.from_messages(messages, **options))


def assert_same_media(one, other):
    """Two prepared prompts are the same to the model, whatever their items' digests."""
    assert one.prompt.token_ids == other.prompt.token_ids and one.prompt.positions == other.prompt.positions
    for ours, theirs in zip(one.prompt.media, other.prompt.media, strict=True):
        np.testing.assert_equal(one.tensors[ours.digest], other.tensors[theirs.digest])


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


def part(source, modality="image", **options):
    url = data_url(source) if isinstance(source, bytes) else source
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url, **options}}


def data_url(data, header="data:application/octet-stream;base64"):
    return f"{header},{base64.b64encode(data).decode()}"


def picture(width=24, height=16, seed=0):
    """Smooth, so that lossy formats keep it, and unlike itself however it is turned."""
    corners = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BILINEAR)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def distance(one, other):
    """The mean difference of two pictures, in levels of 255."""
    assert np.shape(one) == np.shape(other)
    return np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()


def to_hdr(image, curve):
    """The signal from 0 to 1 of an sRGB picture in BT.2020, with white at 203 nits. `curve` is "pq" or "hlg"."""
    signal = np.asarray(image) / 255
    light = np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    nits = 203 * light @ np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]).T
    if curve == "pq":
        power = (nits / 10000) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    luminance = (nits @ [0.2627, 0.6780, 0.0593])[..., None].clip(1e-6) / 1000
    scene = nits / 1000 * luminance ** (-0.2 / 1.2)
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.17883 * np.log((12 * scene - 0.28467).clip(1e-6)) + 0.55991)


def tone(rate, seconds=1.0, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)).astype(np.float32)


def recording(samples, rate, format="wav", codec="pcm_s16le", layout="mono"):
    """`samples` is float32 [n] or [n, channels]."""
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples).reshape(1, -1), format="flt", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def clip(images, fps=10, times=None, format="mp4", codec="libx264", turn=None, spoil=(), **options):
    """`turn` is (degrees counterclockwise, whether to mirror); `spoil` names packets to overwrite with noise."""
    file = io.BytesIO()
    tick = Fraction(1, 1000) if times else 1 / Fraction(fps)
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, rate=fps, options={name: str(value) for name, value in options.items()})
        stream.width, stream.height = images[0].size
        stream.pix_fmt = {"mjpeg": "yuvj420p", "png": "rgb24"}.get(codec, "yuv420p")
        stream.codec_context.time_base = tick
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        packets = []
        for number, image in enumerate(images):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = round(times[number] * 1000) if times else number, tick
            packets += stream.encode(frame)
        for number, packet in enumerate([*packets, *stream.encode(None)]):
            if number in spoil:
                packet.update(b"\x55" * packet.size)
            container.mux(packet)
    return file.getvalue()


def numbered_frames(count, size=(32, 32)):
    """Frames whose grey level tells their number, up to 50."""
    return [Image.new("RGB", size, (5 * (number % 50),) * 3) for number in range(count)]


def frame_number(image):
    return round(np.asarray(image).mean() / 5)


def with_family(monkeypatch, processor_class, modalities):
    """Make every checkpoint belong to a family that has this processor."""
    from whimbrel.checkpoints import checkpoint, families

    family = replace(families.FAMILIES["llama"], modalities=modalities)
    monkeypatch.setattr(checkpoint, "family_of", lambda config: family)
    monkeypatch.setattr(families.Family, "processor_class", lambda self: processor_class)


class Gate:
    """Holds a thread until the test lets it go on."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def hold(self):
        self.reached.set()
        assert self.opened.wait(120)
