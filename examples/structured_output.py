"""Get a typed object from `whimbrel serve MODEL`: python examples/structured_output.py [URL]"""

import sys
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class Capital(BaseModel):
    city: str = Field(max_length=30)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


client = OpenAI(base_url=sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1", api_key="none")
reply = client.chat.completions.parse(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Name the capital of France, and say which continent it is in."}],
    response_format=Capital,
    temperature=0,
)
print(repr(reply.choices[0].message.parsed))
