"""Let the model of `whimbrel serve MODEL` call a function: python examples/tool_loop.py [URL]"""

import sys

from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel, Field


class Weather(BaseModel):
    """Get the weather in a city."""

    city: str = Field(max_length=30)

    def look_up(self) -> str:
        return f"It is snowing in {self.city}, at 17 degrees below zero."  # a real tool would ask a service


client = OpenAI(base_url=sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1", api_key="none")
messages = [{"role": "user", "content": "What is the weather in Oslo?"}]

# A small model has to be told when to call. With a larger one, leave it to "auto" and loop until it calls nothing.
for tool_choice in ("required", "none"):
    reply = client.chat.completions.parse(
        model=client.models.list().data[0].id,
        messages=messages,
        tools=[pydantic_function_tool(Weather, name="get_weather")],
        tool_choice=tool_choice,
        parallel_tool_calls=False,
        temperature=0,
    )
    message = reply.choices[0].message
    messages.append(message)
    for call in message.tool_calls or []:
        print(f"{call.function.name}({call.function.arguments})")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": call.function.parsed_arguments.look_up()})
print(message.content)
