"""Whisper against transformers: the real smallest ones, and seeded weights in the shape of large-v3-turbo."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig, WhisperConfig, WhisperFeatureExtractor
from transformers import WhisperForConditionalGeneration as Oracle
from transformers.generation.logits_process import WhisperTimeStampLogitsProcessor

from tests.checkpoints import download, seed_weights
from tests.speech import RATE, SENTENCES, WHISPER, spoken, wav, with_pauses
from whimbrel import LLM, WhimbrelError
from whimbrel.core.request import TimestampRules
from whimbrel.engine.sampling.timestamps import apply_rules

GERMAN = ("Guten Morgen. Ich habe heute keine Zeit.", "de")


@pytest.fixture(scope="module")
def llm():
    with LLM(WHISPER, dtype="float32", threads=1) as opened:
        yield opened


@pytest.fixture(scope="module")
def oracle():
    return Oracle.from_pretrained(download(WHISPER), dtype=torch.float32)


def features_of(samples, num_mels=80, **options):
    extractor = WhisperFeatureExtractor(feature_size=num_mels)
    return extractor(samples, sampling_rate=RATE, return_tensors="pt", **options).input_features


def text_ids(token_ids):
    return [token_id for token_id in token_ids if token_id < 50256]


def tokens_of(transcript):
    return [token_id for segment in transcript.segments for token_id in segment.tokens]


@pytest.mark.parametrize(
    ("speech", "ours", "theirs"),
    [
        ((" ".join(SENTENCES[1:3]),), {}, {}),
        (GERMAN, {}, {}),
        # This text is so unlikely that temperature 0 would be followed by higher ones.
        (
            GERMAN,
            {"language": "German", "translate": True, "temperature": 1e-6},
            {"language": "de", "task": "translate"},
        ),
    ],
)
def test_tokens_and_timestamps_are_those_of_transformers(llm, oracle, speech, ours, theirs):
    (transcript,) = llm.transcribe(spoken(*speech), False, **ours)
    expected = oracle.generate(features_of(spoken(*speech)), return_timestamps=True, **theirs)[0].tolist()
    assert tokens_of(transcript) == [token_id for token_id in expected if token_id != 50257]
    assert transcript.language == ("de" if speech is GERMAN else "en")


def test_a_prompt_comes_before_the_recording(llm, oracle):
    samples, prompt = spoken(SENTENCES[1]), "all in lower case and without any stops"
    prompt_ids = AutoTokenizer.from_pretrained(download(WHISPER)).get_prompt_ids(prompt, return_tensors="pt")
    expected = oracle.generate(features_of(samples), return_timestamps=True, language="en", prompt_ids=prompt_ids)
    (transcript,) = llm.transcribe(samples, False, prompt=prompt)
    assert text_ids(tokens_of(transcript)) == text_ids(expected[0].tolist())
    assert transcript.text != llm.transcribe(samples, False)[0].text


def test_a_long_recording_has_the_words_of_transformers_own_loop(llm, oracle):
    samples = with_pauses(SENTENCES, 1.5)
    features = features_of(samples, truncation=False, padding="longest")
    expected = oracle.generate(features, return_timestamps=True, language="en", condition_on_prev_tokens=True)
    (transcript,) = llm.transcribe(wav(samples), False)
    assert text_ids(tokens_of(transcript)) == text_ids(expected[0].tolist())
    starts = np.cumsum([0, *(len(spoken(sentence)) / RATE + 1.5 for sentence in SENTENCES[:-1])])
    assert [segment.start for segment in transcript.segments] == pytest.approx(starts, abs=1)
    assert len({segment.seek for segment in transcript.segments}) == 2


def test_an_english_only_model_gives_the_tokens_of_transformers():
    folder, samples = download(f"{WHISPER}.en"), spoken(SENTENCES[2])
    expected = Oracle.from_pretrained(folder).generate(features_of(samples), return_timestamps=True)[0].tolist()
    with LLM(folder, dtype="float32", threads=1) as llm:
        (transcript,) = llm.transcribe(samples, False)
        assert tokens_of(transcript) == [token_id for token_id in expected if token_id != 50256]
        for options in ({"language": "de"}, {"translate": True}):
            with pytest.raises(WhimbrelError, match="only English"):
                llm.transcribe(samples, False, **options)


def write_turbo(folder):
    """128 mels, fewer layers in the decoder, and a language more, which moves every later token."""
    tokenizer = json.loads((download(WHISPER) / "tokenizer.json").read_text("utf-8"))
    added = tokenizer["added_tokens"]
    place = [token["content"] for token in added].index("<|translate|>")
    added.insert(place, added[place] | {"content": "<|yue|>"})
    for token in added[place + 1 :]:
        token.update(id=token["id"] + 1, content=token["content"].replace("nocaptions", "nospeech"))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"post_processor": None}), "utf-8")
    widths = dict(d_model=48, encoder_ffn_dim=100, decoder_ffn_dim=72, encoder_attention_heads=2)
    shape = dict(vocab_size=51866, num_mel_bins=128, encoder_layers=2, decoder_layers=1, decoder_attention_heads=3)
    model = seed_weights(Oracle(WhisperConfig(**widths, **shape, max_target_positions=32, eos_token_id=50257)))
    model.generation_config = GenerationConfig(no_timestamps_token_id=50364, eos_token_id=50257, bos_token_id=50257)
    model.generation_config.max_initial_timestamp_index = 50
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("options", [{}, {"tensor_parallel_size": 3}])
def test_the_shape_of_turbo_gives_the_logprobs_of_transformers(tmp_path, options):
    model, samples = write_turbo(tmp_path), spoken(SENTENCES[0])
    with LLM(tmp_path, dtype="float32", threads=1, **options) as llm:
        served = llm._runtime.served
        transcriber, tokens = served.transcriber, served.transcriber.tokens
        prompt_ids = tokens.opening([]) + tokens.task("yue", translates=False)
        window = transcriber.window(samples, ())
        attempt = llm._runtime.run(transcriber.attempt(window, prompt_ids, 0, 0))
        no_speech_prob = llm._runtime.run(transcriber.no_speech_prob(window, prompt_ids[:1]))
    assert prompt_ids == [50258, 50358, 50360]
    ids = torch.tensor([prompt_ids + attempt.token_ids])
    with torch.no_grad():
        logits = model(features_of(samples, 128), decoder_input_ids=ids).logits
    assert no_speech_prob == pytest.approx(logits[0, 0].softmax(-1)[50363].item(), rel=1e-3)
    logits[..., 50258:50365] = -torch.inf
    rules = WhisperTimeStampLogitsProcessor(model.generation_config, begin_index=3)
    best = [rules(ids[:, :end], logits[:, end - 1]).log_softmax(-1).max(-1) for end in range(3, ids.shape[1])]
    assert attempt.token_ids == [each.indices.item() for each in best]
    assert attempt.avg_logprob == pytest.approx(sum(each.values.item() for each in best) / (len(best) + 1), abs=1e-3)


def test_the_timestamp_rules_ban_what_transformers_bans():
    config = GenerationConfig(no_timestamps_token_id=11, eos_token_id=10, max_initial_timestamp_index=3)
    theirs, rules = WhisperTimeStampLogitsProcessor(config, begin_index=0), TimestampRules(10, 12, 3, [])
    random = np.random.default_rng(0)
    for _ in range(100):
        output_ids = []
        while 10 not in output_ids and len(output_ids) < 12:
            logits = random.normal(size=40).astype(np.float32) - 2 * (np.arange(40) > 11)
            expected = theirs(torch.tensor([output_ids], dtype=torch.long), torch.tensor(logits[None]))[0].numpy()
            apply_rules(rules, logits, output_ids)
            assert np.array_equal(logits, expected), output_ids
            output_ids.append(int(np.argmax(logits + random.gumbel(size=40))))


def test_a_transcript_has_the_same_bits_in_any_company():
    recordings = [spoken(sentence) for sentence in SENTENCES[:3]]
    with LLM(WHISPER, quantization="int8", threads=2) as llm:
        together = llm.transcribe([*recordings, recordings[0]], False, prompt=SENTENCES[1])
    options = dict(enable_prefix_caching=False, speculation="off", max_num_seqs=1, max_num_batched_tokens=5)
    with LLM(WHISPER, quantization="int8", threads=1, **options) as llm:
        assert llm.transcribe(recordings, False, prompt=SENTENCES[1]) == together[:3]
    assert together[3] == together[0]


def test_a_recording_that_fails_leaves_the_others_their_results(llm):
    broken, silent = llm.transcribe([b"no sound", (np.zeros(44100), 44100)], False, return_exceptions=True)
    assert "cannot be read" in str(broken)
    assert (silent.text, silent.language, silent.duration) == ("", None, 1)
