"""Blocks and snapshots that outlive the worker.

All of it runs between steps, a little at a time. So no block has to be held for a writer, and the disk can fall
behind or fail without any request noticing: a block that is evicted before its turn is just not saved.
"""

import errno
import logging
import os
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from whimbrel.core.errors import StartupError
from whimbrel.engine.cache.groups import Group, common_hit
from whimbrel.engine.cache.transfer import StoredBlock, Transfer, entry_path
from whimbrel.engine.sequence import Sequence
from whimbrel.system.prompt_folder import PromptFolder, bytes_on_disk

logger = logging.getLogger(__name__)

_SHARE_OF_BUSY_TIME = 0.015  # for saving, while requests run; the system spends some more on writing back
_MAX_CREDIT_SECONDS = 0.05
_SAVED_BYTES_AT_ONCE = 8 * 2**20  # a request that arrives waits for this much
_LOADED_BYTES_AT_ONCE = 64 * 2**20  # and running answers for this much
_BLOCKS_AT_ONCE = 256
_LOCK_RETRY_SECONDS = 0.005
_WARNING_INTERVAL_SECONDS = 60


@dataclass(frozen=True)
class DiskSettings:
    folder: str
    cap_bytes: int
    fingerprint: str
    label: str
    num_ranks: int
    block_bytes: list[int]  # by group, of all layers of one rank


class _Wanted(NamedTuple):
    group: Group
    place: int  # of the block in the sequence
    block_hash: bytes


@dataclass(slots=True)
class _Progress:
    """Of a running sequence."""

    started_ns: int
    num_noted_blocks: int = 0


@dataclass(slots=True)
class _Restore:
    first: int  # the blocks that the sequence had without the disk
    wanted: deque[_Wanted]
    has_failed: bool = False


@dataclass(frozen=True)
class _Reachable(Container[bytes]):
    """The hashes that a group has in memory or on disk."""

    group: Group
    is_stored: Callable[[int, bytes], bool]

    def __contains__(self, block_hash: object) -> bool:
        assert isinstance(block_hash, bytes)
        return block_hash in self.group.pool.block_of or self.is_stored(self.group.index, block_hash)


class DiskCache:
    def __init__(
        self, settings: DiskSettings, groups: list[Group], transfer: Callable[[Transfer], list[str | None]]
    ) -> None:
        """Raises StartupError."""
        self.settings, self.groups, self._transfer = settings, groups, transfer
        self.folder = PromptFolder(settings.folder)
        self.num_restored_tokens = self.num_written_bytes = self.num_errors = 0
        self.restores: dict[Sequence, _Restore] = {}  # these sequences wait
        self.unsaved: OrderedDict[tuple[int, bytes], int] = OrderedDict()  # (group, hash) to the time of its use
        self._path = str(self.folder.path / settings.fingerprint)
        self._entry_bytes = [settings.num_ranks * bytes_on_disk(each) for each in settings.block_bytes]
        self._running: dict[Sequence, _Progress] = {}
        self._grown: list[Sequence] = []
        self._unreadable: set[tuple[int, bytes]] = set()  # until they are saved anew
        self._credit_seconds = 0.0
        self._credited_at = time.monotonic()
        self._may_warn_at = 0.0
        self._open()

    @property
    def has_work(self) -> bool:
        return bool(self.restores or self.unsaved)

    def work(self, is_idle: bool) -> None:
        """Call before each step."""
        if self.restores:
            self._restore_some()
        began = time.monotonic()
        earned = _SHARE_OF_BUSY_TIME * (began - self._credited_at)
        self._credit_seconds = min(self._credit_seconds + earned, _MAX_CREDIT_SECONDS)
        if is_idle:
            if self.unsaved and not self._save_some():
                time.sleep(_LOCK_RETRY_SECONDS)
        else:
            while self.unsaved and time.monotonic() - began < self._credit_seconds and self._save_some():
                pass
            self._credit_seconds -= time.monotonic() - began
        self._credited_at = time.monotonic()

    # What the manager reports

    def admit(self, sequence: Sequence) -> None:
        self._running[sequence] = _Progress(time.time_ns())
        self._plan_restore(sequence, self._num_blocks(sequence))

    def note_growth(self, sequence: Sequence) -> None:
        self._grown.append(sequence)

    def finish_step(self) -> None:
        for sequence in self._grown:
            if progress := self._running.get(sequence):
                self._note(sequence, progress)
        self._grown.clear()

    def free(self, sequence: Sequence) -> None:
        self.restores.pop(sequence, None)
        if progress := self._running.pop(sequence, None):
            # Its latest snapshot has only now become worth saving.
            progress.num_noted_blocks = max(progress.num_noted_blocks - 4, 0)
            self._note(sequence, progress)

    # Loading

    def _plan_restore(self, sequence: Sequence, first_in_memory: int) -> None:
        first = self._num_blocks(sequence)
        end = common_hit(sequence, [(group, _Reachable(group, self._is_stored)) for group in self.groups])
        wanted: deque[_Wanted] = deque()
        for group in self.groups if end > first else ():
            for index, block_hash in group.blocks_for_hit(sequence, first, end):
                if block_hash in group.pool.block_of:
                    group.pool.release(group.pool.acquire(block_hash))  # so that the others do not evict it
                elif self._is_stored(group.index, block_hash):
                    wanted.append(_Wanted(group, index, block_hash))
        if wanted:
            self.restores[sequence] = _Restore(first_in_memory, wanted)

    def _restore_some(self) -> None:
        """Blocks come in as cached ones that nobody holds, and the sequence takes them over as it would any hit."""
        sequence, restore = next(iter(self.restores.items()))
        loading = list(self._take_wanted(restore.wanted))
        blocks = [StoredBlock(each.group.index, block, each.block_hash) for each, block in loading]
        errors = self._transfer(Transfer("load", self._path, blocks))
        for (wanted, block), error in zip(loading, errors, strict=True):
            if error:
                restore.has_failed = True
                self._unreadable.add((wanted.group.index, wanted.block_hash))
                self._warn(f"An entry of the prompt cache cannot be read ({error}), so its tokens are computed again.")
            else:
                wanted.group.publish_loaded(sequence, wanted.place, block, wanted.block_hash)
            wanted.group.pool.release(block)
        if restore.wanted:
            return
        del self.restores[sequence]
        if restore.has_failed:  # an earlier snapshot or window may still do
            self._plan_restore(sequence, restore.first)
        if sequence not in self.restores:
            end = common_hit(sequence, [(group, group.pool.block_of) for group in self.groups])
            self.num_restored_tokens += (end - restore.first) * self.groups[0].block_size

    def _take_wanted(self, wanted: deque[_Wanted]) -> Iterator[tuple[_Wanted, int]]:
        """The next few, each with a block to load it into."""
        num_bytes = num_blocks = 0
        taken = set()  # a picture may come twice
        while wanted and num_bytes < _LOADED_BYTES_AT_ONCE and num_blocks < _BLOCKS_AT_ONCE:
            each = wanted.popleft()
            pool, key = each.group.pool, (each.group.index, each.block_hash)
            if each.block_hash not in pool.block_of and key not in taken and pool.num_free:
                taken.add(key)
                num_bytes += self._entry_bytes[each.group.index]
                num_blocks += 1
                yield each, pool.allocate()

    def _is_stored(self, group: int, block_hash: bytes) -> bool:
        return (group, block_hash) not in self._unreadable and all(map(os.path.exists, self._paths(group, block_hash)))

    # Saving

    def _note(self, sequence: Sequence, progress: _Progress) -> None:
        end = min(self._num_blocks(sequence), len(sequence.block_hashes))
        for group in self.groups:
            for index, block_hash in group.blocks_to_save(sequence, progress.num_noted_blocks, end):
                # Later blocks count as older, since a prefix is of use without its tail but not the other way round.
                self.unsaved[group.index, block_hash] = progress.started_ns - 1000 * index
        progress.num_noted_blocks = end
        for _ in range(len(self.unsaved) - 2 * sum(group.pool.num_blocks for group in self.groups)):
            self.unsaved.popitem(last=False)  # long since evicted

    def _save_some(self) -> bool:
        """False if another process is writing."""
        blocks = self._next_to_save()
        if not blocks:
            return True
        num_bytes = sum(self._entry_bytes[each.group] for each in blocks)
        try:
            with self.folder.writing(num_bytes, self.settings.cap_bytes):
                self.folder.create_model(self.settings.fingerprint, self.settings.label)
                failure = next(filter(None, self._transfer(Transfer("save", self._path, blocks))), None)
        except BlockingIOError:
            for each in reversed(blocks):
                self.unsaved[each.group, each.block_hash] = each.last_used_ns
                self.unsaved.move_to_end((each.group, each.block_hash), last=False)
            return False
        except OSError as error:
            failure = str(error)
        if failure:
            self.unsaved.clear()
            self._warn(f"The prompt cache cannot be written to {self.settings.folder} ({failure}). Requests go on.")
        else:
            self.num_written_bytes += num_bytes
            self._unreadable.difference_update((each.group, each.block_hash) for each in blocks)
        return True

    def _next_to_save(self) -> list[StoredBlock]:
        """On the way, those that are stored already are marked as used."""
        blocks: list[StoredBlock] = []
        num_bytes_left = min(_SAVED_BYTES_AT_ONCE, self.settings.cap_bytes // 10)
        for _ in range(min(len(self.unsaved), _BLOCKS_AT_ONCE)):
            group, block_hash = next(iter(self.unsaved))
            if blocks and self._entry_bytes[group] > num_bytes_left:
                break
            used_ns = self.unsaved.pop((group, block_hash))
            block = self.groups[group].pool.block_of.get(block_hash)
            if not self._mark_used(group, block_hash, used_ns) and block is not None:
                blocks.append(StoredBlock(group, block, block_hash, used_ns))
                num_bytes_left -= self._entry_bytes[group]
        return blocks

    def _mark_used(self, group: int, block_hash: bytes, used_ns: int) -> bool:
        """False if it is not stored."""
        try:
            for path in self._paths(group, block_hash):
                os.utime(path, ns=(used_ns, used_ns))
        except OSError:
            return False
        return (group, block_hash) not in self._unreadable

    def _open(self) -> None:
        folder, cap_bytes = self.settings.folder, self.settings.cap_bytes
        if cap_bytes < sum(self._entry_bytes):
            raise StartupError(
                f"--prompt-cache-size is {cap_bytes} bytes, but one block of this model takes {sum(self._entry_bytes)}."
            )
        try:
            with self.folder.writing(0, cap_bytes):  # the cap may have been lowered
                pass
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise StartupError(f"--prompt-cache-dir {folder} cannot be used ({error}).") from None
            self._warn(f"The disk of the prompt cache, {folder}, is full ({error}).")

    def _paths(self, group: int, block_hash: bytes) -> Iterator[str]:
        return (entry_path(self._path, group, block_hash, rank) for rank in range(self.settings.num_ranks))

    def _num_blocks(self, sequence: Sequence) -> int:
        return sequence.num_computed_tokens // self.groups[0].block_size

    def _warn(self, message: str) -> None:
        self.num_errors += 1
        if time.monotonic() >= self._may_warn_at:
            self._may_warn_at = time.monotonic() + _WARNING_INTERVAL_SECONDS
            logger.warning("%s", message)
