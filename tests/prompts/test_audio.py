import os
import shutil
import subprocess
import wave
from io import BytesIO

import numpy as np
import pytest

from tests.prompts.factories import clip, numbered_frames, recording, tone
from whimbrel.core.errors import RequestError
from whimbrel.prompts.media.audio import decode_audio

# name: (container, codec, sample rate)
FORMATS = {
    "wav": ("wav", "pcm_s16le", 44100),
    "wav-8-bit": ("wav", "pcm_u8", 11025),
    "wav-24-bit": ("wav", "pcm_s24le", 96000),
    "mp3": ("mp3", "libmp3lame", 44100),
    "flac": ("flac", "flac", 22050),
    "ogg": ("ogg", "libopus", 48000),
    "m4a": ("ipod", "aac", 44100),
    "mp4": ("mp4", "aac", 32000),
    "webm": ("webm", "libopus", 48000),
}
SENTENCE = "thank you very much for your attention"


def decode(content, max_seconds=60):
    samples = decode_audio(content, 16000, max_seconds, check=lambda: None)
    assert samples.dtype == np.float32 and samples.ndim == 1
    return samples


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * 16000 / len(samples)


def pcm_wav(samples, rate):
    """Written by the standard library; `samples` is [n, channels]."""
    file = BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        writer.writeframes((samples * 32767).astype("<i2").tobytes())
    return file.getvalue()


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 44100, 48000, 192000])
def test_a_second_at_any_rate_gives_the_same_second(rate):
    samples = decode(pcm_wav(tone(rate)[:, None], rate))
    assert len(samples) == 16000
    assert np.abs(samples - tone(16000))[100:-100].max() < 2e-3


@pytest.mark.parametrize("num_channels", [2, 3, 6, 12])
def test_channels_are_averaged_before_resampling(num_channels):
    channels = np.zeros((48000, num_channels), np.float32)
    channels[:, -1] = tone(48000)
    assert np.abs(decode(pcm_wav(channels, 48000)) - tone(16000) / num_channels)[100:-100].max() < 2e-3


@pytest.mark.parametrize("convert", [lambda a: a, lambda a: a.T, lambda a: (a * 32768).astype(np.int16)])
def test_an_array_may_have_its_channels_on_either_axis(convert):
    stereo = np.stack([tone(48000, 0.01), np.zeros(480, np.float32)], axis=1)
    assert np.abs(decode((convert(stereo), 48000)) - tone(16000, 0.01) / 2)[20:-20].max() < 2e-3


def test_an_array_at_the_models_rate_is_unchanged():
    assert np.array_equal(decode(tone(16000)), tone(16000))


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_sounds_like_the_wav(name):
    container, codec, rate = FORMATS[name]
    samples = decode(recording(np.stack([tone(rate)] * 2, axis=1), rate, container, codec, "stereo"))
    assert 16000 <= len(samples) < 16600  # AAC fills its last block
    assert np.abs(samples[:16000] - tone(16000))[800:-800].mean() < 0.03


def test_recordings_joined_end_to_end_may_differ_in_rate():
    first = recording(tone(44100), 44100, "adts", "aac")
    second = recording(np.stack([tone(24000, hertz=880)] * 2, axis=1), 24000, "adts", "aac", "stereo")
    samples = decode(first + second)
    assert (pitch(samples[2000:10000]), pitch(samples[-10000:-2000])) == (440, 880)


@pytest.mark.parametrize("rate", [8000, 16000, 48000])
def test_one_sample_is_enough(rate):
    assert len(decode(pcm_wav(np.full((1, 1), 0.5), rate))) == max(1, 16000 // rate)


def test_a_wav_that_was_streamed_or_cut_off_gives_what_is_there():
    whole = bytearray(pcm_wav(tone(16000)[:, None], 16000))
    assert len(decode(bytes(whole[: 44 + 2 * 8000]))) == 8000
    whole[4:8] = whole[40:44] = b"\xff" * 4
    assert len(decode(bytes(whole))) == 16000


def test_the_cap_on_seconds_holds_however_small_the_file():
    silence = recording(np.zeros(8000 * 100, np.float32), 8000, "flac", "flac")
    assert len(silence) < 50_000
    assert len(decode(silence, max_seconds=100)) == 1_600_000
    with pytest.raises(RequestError, match="--max-media-seconds"):
        decode(silence, max_seconds=2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"not a recording", "Send WAV"),
        (pcm_wav(np.zeros((0, 1)), 16000), "no samples"),
        (pcm_wav(np.zeros((100, 1)), 10**9), "sample rate"),
        (recording(np.full(100, np.nan, np.float32), 16000, codec="pcm_f32le"), "NaN"),
        (clip(numbered_frames(2)), "no audio track"),
        ((tone(16000), 0), "sample rate"),
        (np.zeros((2, 2, 2)), "samples by channels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_audio_is_refused_with_the_cause(content, cause):
    with pytest.raises(RequestError, match=cause):
        decode(content)


def test_a_playlist_cannot_make_us_read_another_file(tmp_path, monkeypatch):
    (tmp_path / "private.wav").write_bytes(recording(tone(16000), 16000))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match="cannot be read"):
        decode(b"ffconcat version 1.0\nfile private.wav\n")


@pytest.mark.skipif(not shutil.which("espeak-ng") and not os.environ.get("CI"), reason="needs espeak-ng to speak")
def test_whisper_transcribes_speech_in_every_format():
    import torch
    from scipy.signal import resample_poly
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    spoken = subprocess.run(["espeak-ng", "-v", "en-us", "--stdout", SENTENCE], capture_output=True, check=True)
    speech = np.frombuffer(spoken.stdout[44:], "<i2") / 32768  # mono, at 22,050 Hz
    heard = []
    for container, codec, rate in FORMATS.values():
        stereo = resample_poly(speech, rate, 22050)[:, None] * [0.9, 0.5]
        heard.append(decode(recording(stereo.astype(np.float32), rate, container, codec, "stereo")))
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny", dtype=torch.float32)
    # Its encoder hears 10 seconds in place of 30, nearly all of which would be padding.
    encoder = model.model.encoder
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:500])
    model.config.max_source_positions = 500
    features = processor(
        heard, sampling_rate=16000, max_length=160_000, return_tensors="pt", return_attention_mask=True
    )
    texts = processor.batch_decode(
        model.generate(**features, language="en", max_new_tokens=10), skip_special_tokens=True
    )
    assert dict(zip(FORMATS, [text.strip(" .!").lower() for text in texts], strict=True)) == dict.fromkeys(
        FORMATS, SENTENCE
    )
