import numpy as np
import pytest
from PIL import Image
from skimage import data
from transformers import AutoProcessor
from transformers.video_utils import load_video

from tests.models.oracle import EXACT, reference_logprobs
from tests.prompts.factories import clip, part, user
from whimbrel import LLM, SamplingParams

QUESTION = "Which animal is in this video?"


@pytest.mark.slow
def test_smolvlm2_says_what_a_clip_shows_with_transformers_logprobs(smolvlm2, tmp_path):
    photograph, path = Image.fromarray(data.chelsea()), tmp_path / "pan.mp4"
    path.write_bytes(clip([photograph.crop((4 * at, 0, 4 * at + 360, 300)) for at in range(20)], preset="veryfast"))
    with LLM(str(smolvlm2), dtype="float32") as llm:
        sampling = SamplingParams(temperature=0, max_tokens=16, logprobs=5)
        [result] = llm.chat(user(part(path.read_bytes(), "video"), QUESTION), sampling, use_tqdm=False)
    [output] = result.outputs
    assert "cat" in output.text.lower()

    processor = AutoProcessor.from_pretrained(smolvlm2)
    frames, metadata = load_video(
        str(path),
        backend="pyav",
        sample_indices_fn=lambda metadata, **_: processor.video_processor.sample_frames(metadata, fps=1, num_frames=2),
    )
    text = processor.apply_chat_template(user({"type": "video"}, QUESTION), add_generation_prompt=True)
    pixels = processor(text=text, videos=[[frames]], video_metadata=[[metadata]], return_tensors="pt")["pixel_values"]
    rows = reference_logprobs(smolvlm2, [*result.prompt_token_ids, *output.token_ids], pixel_values=pixels)
    pairs = zip(output.logprobs, rows[len(result.prompt_token_ids) - 1 : -1], strict=True)
    errors = [entry.logprob - row[token_id] for listed, row in pairs for token_id, entry in listed.items()]
    assert np.abs(errors).max() < EXACT
