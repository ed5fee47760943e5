from PIL import Image
from skimage import data

from tests.prompts.factories import clip, part, user
from whimbrel import LLM, SamplingParams


def test_smolvlm2_says_what_a_clip_shows(smolvlm2):
    photograph = Image.fromarray(data.chelsea())
    pan = clip([photograph.crop((4 * at, 0, 4 * at + 360, 300)) for at in range(20)])
    messages = user(part(pan, "video"), "Which animal is in this video?")
    [result] = LLM(str(smolvlm2)).chat(messages, SamplingParams(temperature=0, max_tokens=16), use_tqdm=False)
    assert "cat" in result.outputs[0].text.lower()
