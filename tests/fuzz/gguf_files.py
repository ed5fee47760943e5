"""Fuzz the reading of GGUF files: `python -m tests.fuzz.gguf_files [--cases N] [--seed N] [MODEL [MMPROJ]]`.

A case damages a sound file, and then does with it what a start does, short of computing. That must succeed, or raise
a StartupError that names the file, and must not take much memory. A failure prints the seed that repeats it.
"""

import argparse
import logging
import os
import shutil
import struct
import tempfile
import tracemalloc
from collections import Counter
from pathlib import Path
from random import Random

import gguf
from tokenizers import Tokenizer

from tests.gguf.tiny import write_smallest
from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.models.loader import load_model
from whimbrel.ops.backends import open_backend

MAX_BYTES = 256 * 2**20
_EXTREMES = [0, 1, 2, 3, 7, 8, 9, 12, 31, 33, 255, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
_FLOATS = [0.0, -1.0, 1e-45, 3e38, float("inf"), float("nan")]


class Victim:
    """A sound file, and the places of its header's fields as the `gguf` package finds them."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.data, self.header_bytes = path.read_bytes(), int(reader.data_offset)
        self.fields = []  # (offset, bytes), with only the first entries of an array
        for field in (*reader.fields.values(), *(tensor.field for tensor in reader.tensors)):
            offset = int(field.offset)
            for part in field.parts[:9]:
                self.fields += [(offset + at * part.itemsize, part.itemsize) for at in range(min(part.size, 4))]
                offset += part.nbytes

    def damaged(self, random):
        data = bytearray(self.data)
        for _ in range(random.choice([1, 1, 1, 2, 5])):
            random.choices([self._set_field, self._nudge_field, self._flip_bit, self._move_bytes], [5, 3, 2, 1])[0](
                data, random
            )
        return data[: random.randrange(len(data))] if random.random() < 0.03 else data

    def _set_field(self, data, random):
        offset, size = random.choice(self.fields)
        value = (random.choice(_EXTREMES) % 256**size).to_bytes(size, "little")
        if size == 4 and random.random() < 0.2:
            value = struct.pack("<f", random.choice(_FLOATS))
        data[offset : offset + size] = value

    def _nudge_field(self, data, random):
        offset, size = random.choice(self.fields)
        old = int.from_bytes(data[offset : offset + size], "little")
        new = random.choice([old + 1, old - 1, old * 2, old // 2, old + 32])
        data[offset : offset + size] = (new % 256**size).to_bytes(size, "little")

    def _flip_bit(self, data, random):
        data[random.randrange(self.header_bytes)] ^= 1 << random.randrange(8)

    def _move_bytes(self, data, random):
        start, length = random.randrange(self.header_bytes), random.randrange(1, 40)
        data[start : start + length] = random.randbytes(random.choice([0, length, 2 * length]))


def start(model, mmproj):
    checkpoint = open_checkpoint(str(model), mmproj=str(mmproj or "none"))
    if checkpoint.has_tokenizer:
        Tokenizer.from_buffer(checkpoint.read_tokenizer().json).encode("abc <|im_end|> \u00e9")
    settings = EngineSettings(device="cpu", threads=1)
    load_model(checkpoint, settings, open_backend(settings))


def fuzz(sound_files, folder, seeds):
    """`sound_files` are a model and perhaps its projector. Returns how many cases were loaded, and how many refused."""
    victims, outcomes = [Victim(path) for path in sound_files], Counter()
    for seed in seeds:
        random = Random(seed)
        paths = [folder / f"{seed}-{index}.gguf" for index in range(len(victims))]
        chosen = random.randrange(len(victims))
        for index, (path, victim) in enumerate(zip(paths, victims, strict=True)):
            path.write_bytes(victim.damaged(random) if index == chosen else victim.data)
        tracemalloc.start()
        try:
            start(paths[0], paths[1] if paths[1:] else None)
            outcomes["loaded"] += 1
        except StartupError as error:
            assert any(path.name in str(error) for path in paths), f"seed {seed}: {error}"
            assert len(str(error)) < 2000, f"seed {seed}: {error!s:.2000}"
            outcomes["refused"] += 1
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < MAX_BYTES, f"seed {seed} took {peak:,} bytes"
        for path in paths:
            path.unlink()
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="a small model, and its projector")
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    folder = Path(tempfile.mkdtemp())
    os.environ |= {"WHIMBREL_CACHE_DIR": str(folder / "cache"), "WHIMBREL_CACHE_SIZE": "off"}
    try:
        files = args.files or [write_smallest(folder / "sound.gguf")]
        print(dict(fuzz(files, folder, range(args.seed, args.seed + args.cases))))
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
