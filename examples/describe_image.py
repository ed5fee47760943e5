"""Ask about a picture, without a server: python examples/describe_image.py photo.jpg"""

import sys

from whimbrel import LLM, SamplingParams

picture = {"type": "image_url", "image_url": {"url": sys.argv[1], "detail": "low"}}
question = {"type": "text", "text": "What is in this picture?"}

with LLM("HuggingFaceTB/SmolVLM-256M-Instruct") as llm:
    (result,) = llm.chat([{"role": "user", "content": [picture, question]}], SamplingParams(temperature=0))
print(result.outputs[0].text.strip())
