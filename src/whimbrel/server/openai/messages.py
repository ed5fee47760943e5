"""Messages and tools as the OpenAPI document shows them. Their readers take more forms than these."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType


class FunctionCall(Struct):
    """In a stream, only the first piece of a call has a name."""

    name: str | UnsetType = UNSET
    arguments: str = ""


class ToolCall(Struct, kw_only=True):
    index: int | UnsetType = UNSET  # in a stream
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: FunctionCall


class ImageUrl(Struct):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"
    max_frames: int = 1


class AudioUrl(Struct):
    url: str


class VideoUrl(Struct):
    url: str
    fps: float | None = None
    max_frames: int | None = None
    start_time: float | None = None
    end_time: float | None = None
    size: int | None = None


class InputAudio(Struct):
    data: str
    format: str | None = None


class File(Struct):
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None
    pdf_mode: Literal["auto", "text", "pages"] | None = None


class TextPart(Struct, tag="text"):
    text: str


class ImagePart(Struct, tag="image_url"):
    image_url: str | ImageUrl


class AudioPart(Struct, tag="audio_url"):
    audio_url: str | AudioUrl


class VideoPart(Struct, tag="video_url"):
    video_url: str | VideoUrl


class InputAudioPart(Struct, tag="input_audio"):
    input_audio: InputAudio


class FilePart(Struct, tag="file"):
    file: File


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[TextPart | ImagePart | AudioPart | VideoPart | InputAudioPart | FilePart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: FunctionCall | None = None
    refusal: str | None = None
    name: str | None = None
    tool_call_id: str | None = None


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, tag="function"):
    function: Function
