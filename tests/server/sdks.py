"""What the tests of the three protocols share: the official clients, and things to send."""

import base64
import io

import anthropic
import ollama
import openai
from PIL import Image

from tests.server.scripted import call

PARAMETERS = {"type": "object", "required": ["city"], "properties": {"city": {"enum": ["Oslo", "Rome"]}}}
SHAPE = PARAMETERS | {"additionalProperties": False}
FUNCTION = {"name": "weather", "description": "Of a city.", "parameters": PARAMETERS}
WORKING = f"<think>\nTwo cities.\n</think>\n\nI look.{call('weather', city='Oslo')}\n{call('weather', city='Rome')}"
# What each protocol's second request must come to, as a chat completion.
TOOL_LOOP = {
    "tools": [{"type": "function", "function": FUNCTION}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Oslo or Rome?"},
        {
            "role": "assistant",
            "reasoning_content": "Two cities.",
            "content": "I look.",
            "tool_calls": [{"function": {"name": "weather", "arguments": {"city": city}}} for city in ("Oslo", "Rome")],
        },
        {"role": "tool", "content": "Snow"},
        {"role": "tool", "content": "Sun"},
    ],
}


def _picture():
    file = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


PICTURE = _picture()
NOTE = base64.b64encode(b"The key is under the mat.").decode()


def anthropic_client(server, key="none"):
    """It checks each reply against its own types, as does `openai_client`."""
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    options = dict(max_retries=0, http_client=direct, _strict_response_validation=True)
    return anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key=key, **options)


def openai_client(server, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    options = dict(max_retries=0, http_client=direct, _strict_response_validation=True)
    return openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=key, **options)


def ollama_client(server, key="none"):
    return ollama.Client(f"http://127.0.0.1:{server.port}", headers={"authorization": f"Bearer {key}"}, trust_env=False)
