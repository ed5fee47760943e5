"""Transcribe a caller's recordings side by side."""

import asyncio
from collections.abc import Sequence
from numbers import Real
from typing import Any

from tqdm import tqdm

from whimbrel.core.errors import WhimbrelError
from whimbrel.prompts.media.sources import read_source
from whimbrel.serving.served_model import ServedModel
from whimbrel.serving.speech.transcript import SpeechRequest, Transcript
from whimbrel.serving.speech.transcription import transcribing


def list_recordings(audio: Any) -> list[Any]:
    """A list of samples, or of samples and their rate, is one recording."""
    is_one = not isinstance(audio, list | tuple) or (bool(audio) and isinstance(audio[-1], Real))
    return [audio] if is_one else list(audio)


async def transcribe_all(
    served: ServedModel, sources: Sequence[Any], request: SpeechRequest, show_progress: bool, return_exceptions: bool
) -> list[Transcript | Any]:
    served.check_task("transcribe")
    open_recordings = asyncio.Semaphore(2 * served.num_slots)  # each may hold a temporary file

    async def transcribe(source: Any) -> Transcript | WhimbrelError:
        try:
            async with open_recordings:
                content = await asyncio.to_thread(read_source, source, "audio", served.prompt_settings, True)
                async with transcribing(served, content, request) as transcription:
                    return await transcription.whole()
        except WhimbrelError as error:
            if not return_exceptions:
                raise
            return error.with_traceback(None)
        finally:
            bar.update()

    with tqdm(total=len(sources), desc="Transcribing", disable=not show_progress) as bar:
        tasks = [asyncio.create_task(transcribe(source)) for source in sources]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
