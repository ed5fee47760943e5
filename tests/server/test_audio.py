"""/v1/audio, with OpenAI's SDK and the real whisper-tiny."""

import io
import re
import sys

import av
import jsonschema
import numpy as np
import openai
import pytest

from tests.server.servers import serving, user
from tests.server.test_admin import closed
from tests.speech import RATE, SENTENCES, WHISPER, spoken, wav

ROUTE = "/v1/audio/transcriptions"
SENTENCE = SENTENCES[7]


@pytest.fixture(scope="module")
def whisper():
    with serving(WHISPER, "--max-upload-size", "4MiB", "--max-recording-seconds", 100) as running:
        yield running


def transcribe(server, data=None, **fields):
    file = ("talk.wav", data or wav(spoken(SENTENCE)))
    return server.client.audio.transcriptions.create(model="whisper-1", file=file, **fields)


def encoded(samples, container_format, codec, rate):
    file = io.BytesIO()
    with av.open(file, "w", container_format) as container:
        stream = container.add_stream(codec, rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def test_every_format_has_the_words(whisper):
    assert transcribe(whisper).text == SENTENCE
    assert transcribe(whisper, response_format="text", language="en-US") == f"{SENTENCE}\n"
    cue = rf"00:00:00(.)000 --> 00:00:0[2-5].\d\d\d\n{SENTENCE}\n\n"
    assert re.fullmatch(f"1\n{cue}", transcribe(whisper, response_format="srt"))[1] == ","
    assert re.fullmatch(f"WEBVTT\n\n{cue}", transcribe(whisper, response_format="vtt"))[1] == "."


def test_verbose_json_is_valid_by_the_sdk(whisper):
    reply = transcribe(whisper, response_format="verbose_json", timestamp_granularities=["segment"])
    reply = type(reply).model_validate(reply.to_dict())
    (segment,) = reply.segments
    assert (reply.language, reply.duration) == ("english", len(spoken(SENTENCE)) / RATE)
    assert segment.text == f" {SENTENCE}"
    assert segment.no_speech_prob < 0.2 and -1 < segment.avg_logprob < 0


@pytest.mark.parametrize("kind", [("mp3", "libmp3lame", 44100), ("webm", "libopus", 48000), ("mp4", "aac", 44100)])
def test_compressed_stereo_gives_the_same_words(whisper, kind):
    assert transcribe(whisper, encoded(spoken(SENTENCE), *kind)).text == SENTENCE


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_translation_is_in_english(whisper):
    file = ("talk.wav", wav(spoken("Guten Morgen. Ich habe heute keine Zeit.", "de")))
    heard = transcribe(whisper, file[1], response_format="verbose_json")
    assert (heard.language, "Zeit" in heard.text) == ("german", True)
    reply = whisper.client.audio.translations.create(model="whisper-1", file=file, response_format="verbose_json")
    assert re.search(r"\b(I|to|the|have)\b", reply.text)  # all that can be asked of the smallest model
    assert reply.language == "english"


def test_a_stream_has_each_window_and_skips_one_without_sound(whisper):
    samples = np.zeros(66 * RATE, np.float32)
    for start, sentence in ((0, SENTENCE), (60 * RATE, SENTENCES[2])):
        samples[start : start + len(spoken(sentence))] = spoken(sentence)
    first, second, done = transcribe(whisper, wav(samples), stream=True)
    assert first.delta == SENTENCE
    assert second.delta.endswith("in a small hospital near the river.")
    assert (done.type, done.text) == ("transcript.text.done", first.delta + second.delta)


def test_a_stream_shows_life_while_its_model_loads_and_then_carries_a_refusal(smollm2):
    impatient = (
        "from whimbrel.server import sse; sse.HEARTBEAT_SECONDS = 0.02; from whimbrel.cli.main import main; main()"
    )
    with serving(smollm2, WHISPER, program=[sys.executable, "-P", "-c", impatient]) as server:
        reply = server.http.post(ROUTE, data={"stream": "true"}, files={"file": b"These are no sounds."})
        assert reply.status_code == 200 and reply.text.startswith(": keep-alive") and "cannot be read" in reply.text
        file = ("talk.wav", wav(spoken(SENTENCE)))
        *_, done = server.client.audio.transcriptions.create(model=WHISPER, file=file, stream=True)
        assert done.text == SENTENCE


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"timestamp_granularities": ["word"]}, "'word', but only segment"),
        ({"response_format": "diarized_json"}, "response_format must be one of"),
        ({"include": ["logprobs"]}, "include is not supported"),
        ({"language": "klingon"}, "does not know the language 'klingon'"),
        ({"language": "yue"}, "does not know the language 'yue'"),
        ({"temperature": 3}, "temperature must be"),
        ({"temperature": "warm"}, "temperature must be"),
        ({"prompt": "a" * 70_000}, "prompt must be text of at most"),
        ({"stream": True, "response_format": "srt"}, "A stream has only text"),
        ({"data": b"These are no sounds."}, "cannot be read"),
        ({"data": wav(np.zeros(0))}, "no samples|cannot be read"),
        ({"data": wav(np.zeros(101 * RATE))}, "--max-recording-seconds"),
        ({"data": bytes(5 * 2**20)}, "--max-upload-size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_is_refused_by_name(whisper, fields, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as caught:
        transcribe(whisper, **fields)
    assert caught.value.status_code in (400, 413)


def test_a_body_that_is_no_whole_form_is_refused(whisper):
    part = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n' + wav(spoken(SENTENCE))
    form = {"content-type": "multipart/form-data; boundary=x"}
    for request, cause in [
        ({"json": {"file": "a.wav"}}, "must be multipart/form-data"),
        ({"files": {"file": (None, "a.wav")}}, "must be an uploaded file"),
        ({"files": {"file": ("a.wav", b"")}}, "empty"),
        ({"files": [("file", b"a"), ("file", b"b")]}, "Too many files"),
        ({"content": part, "headers": form}, "cut short"),
        ({"content": b"nonsense", "headers": form}, "cannot be read"),
        ({"content": part, "headers": {"content-type": "multipart/form-data"}}, "boundary"),
    ]:
        response = whisper.http.post(ROUTE, **request)
        assert (response.status_code, cause in response.text) == (400, True), response.text


def test_blank_fields_count_as_absent_and_unknown_ones_are_named(whisper):
    fields = {"language": "", "temperature": "", "vad_filter": "true"}
    response = whisper.http.post(ROUTE, files={"file": wav(spoken(SENTENCE))}, data=fields)
    assert (response.json()["text"], response.headers["x-whimbrel-ignored"]) == (SENTENCE, "vad_filter")


def test_the_metrics_count_seconds_of_sound(whisper):
    def counted():
        return float(re.search(r"transcribed_seconds_total\{.*\} (.+)", whisper.http.get("/metrics").text)[1])

    before = counted()
    assert transcribe(whisper, wav(np.zeros(3 * RATE))).text == ""
    assert counted() == pytest.approx(before + 3)


def test_a_model_of_another_task_names_the_right_route(whisper, server):
    assert ROUTE in whisper.post(messages=user("Hi")).json()["error"]["message"]
    with pytest.raises(openai.BadRequestError, match="cannot transcribe"):
        transcribe(server)
    (model,) = whisper.http.get("/v1/models").json()["data"]
    assert (model["tasks"], model["modalities"]) == (["transcribe"], ["text", "audio"])


@pytest.mark.parametrize("response_format", ["json", "verbose_json", "srt", "vtt"])
def test_a_reply_is_as_the_openapi_document_says(whisper, response_format):
    document = whisper.http.get("/openapi.json").json()
    described = document["paths"][ROUTE]["post"]["responses"]["200"]["content"]
    response = whisper.http.post(
        ROUTE, files={"file": wav(spoken(SENTENCE))}, data={"response_format": response_format}
    )
    media_type = response.headers["content-type"].partition(";")[0]
    schema = described[media_type]["schema"] | {"components": closed(document["components"])}
    jsonschema.Draft202012Validator(schema).validate(response.json() if "json" in media_type else response.text)
