"""The real worker loop around an engine that counts, and that misbehaves on cue.

An answer is the sum of the prompt and its media tensors, plus 0, 1, 2 and so on. The first token may be a cue.
While the checkpoint's folder has a file "hold", answers stay at three tokens; "refusal" keeps it from starting.
An adapter is a file that holds its digest.
"""

import os
import signal
import threading
import time
from pathlib import Path

from msgspec.structs import replace

from whimbrel.cluster import worker
from whimbrel.core.errors import StartupError
from whimbrel.core.events import BlockStored, EncodingStored, EngineLoad
from whimbrel.core.hashing import block_hashes
from whimbrel.core.request import AdapterInfo, EngineInfo, NewTokens

CRASH, DEADLOCK, SPIN, SLOW_STEP, BAD_MEDIA = range(9001, 9006)
SLOW_STEP_SECONDS = 4


class ScriptedEngine:
    def __init__(self, checkpoint, settings):
        if (refusal := Path(checkpoint.folder) / "refusal").exists():
            raise StartupError(refusal.read_text())
        self.info = EngineInfo("cpu", "portable", 1, "float32", 10000, (), 10**6, 256, settings.block_size, 10**6)
        adapters = [AdapterInfo(name, path, Path(path).read_text(), 1, 1, 1) for name, path in settings.adapter_paths]
        self.info = replace(self.info, adapters=tuple(adapters))
        self.hold = Path(checkpoint.folder) / "hold"
        self.requests, self.offsets, self.media, self.names = {}, {}, {}, set()
        self.wanted, self.events, self.failures = [], [], []
        self.num_output_tokens = self.num_encoder_misses = 0

    def add(self, request):
        self.info.check(request.prompt, request.sampling)
        self.requests[request.request_id] = request
        self.offsets[request.request_id] = len(request.output_token_ids)
        self.wanted += [item.digest for item in request.prompt.media if item.digest not in self.media]

    def abort(self, request_id):
        self.requests.pop(request_id, None)

    def supply_media(self, digest, tensors):
        self.num_encoder_misses += 1
        self.media[digest] = sum(int(tensor.astype(float).sum()) for tensor in tensors.values())
        self.events.append(EncodingStored(digest))

    def runnable(self):
        return [each for each in self.requests.values() if all(item.digest in self.media for item in each.prompt.media)]

    @property
    def has_work(self):
        return bool(self.runnable())

    def step(self):
        time.sleep(0.002)
        return [piece for request in self.runnable() if (piece := self.advance(request))]

    def advance(self, request):
        request_id, prompt = request.request_id, request.prompt
        cue, offset = prompt.token_ids[0], self.offsets[request_id]
        if offset == 3 and self.hold.exists():
            return None
        if cue == CRASH:
            os.kill(os.getpid(), signal.SIGKILL)
        if cue == DEADLOCK:
            threading.Event().wait()
        began = time.monotonic()
        while cue == SPIN or (cue == SLOW_STEP and time.monotonic() < began + SLOW_STEP_SECONDS):
            pass
        if cue == BAD_MEDIA:
            self.failures.append((request_id, "The image could not be encoded."))
            return self.abort(request_id)
        num_cached = self.store(request) if offset == 0 else 0
        self.offsets[request_id] += 1
        self.num_output_tokens += 1
        if is_last := offset + 1 == request.sampling.max_tokens:
            self.abort(request_id)
        token = sum(prompt.token_ids) + sum(self.media[item.digest] for item in prompt.media) + offset
        return NewTokens(request_id, offset, [token], None, "length" if is_last else None, num_cached)

    def store(self, request):
        size, tokens = self.info.block_size, request.prompt.token_ids
        names = block_hashes(request, tokens, size)
        num_hits = sum(name in self.names for name in names)
        for at in range(num_hits, len(names)):
            start, parent = at * size, names[at - 1] if at else None
            media = request.prompt.media_in(start, start + size)
            self.events.append(BlockStored(names[at], parent, start, tokens[start : start + size], media))
        self.names.update(names)
        return num_hits * size

    def take(self, name):
        taken = getattr(self, name)
        setattr(self, name, [])
        return taken

    def take_wanted_media(self):
        return self.take("wanted")

    def take_failures(self):
        return self.take("failures")

    def take_events(self):
        return self.take("events")

    def load(self):
        return EngineLoad(len(self.requests), 0, 0, 0.0, 0, 0, self.num_output_tokens, 0, 0, self.num_encoder_misses)


if __name__ == "__main__":
    worker.main(ScriptedEngine)
