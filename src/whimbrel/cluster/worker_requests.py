"""The requests of one worker, and which of them is to blame if it dies."""

from collections.abc import Iterator
from itertools import islice

from whimbrel.cluster.generation import Generation

# Trials one by one would keep a long queue waiting for too long. After this, the rest go together.
_TRIALS_SECONDS = 5.0
# A worker may be killed from outside, and again right after its restart, so one or two losses prove nothing.
_MAX_FRUITLESS_TRIES = 3
_MAX_LONE_LOSSES = 8  # for a request that gets a token out of each worker that it kills


class WorkerRequests:
    """A lost worker's requests are resumed one at a time, each as soon as the one before has made a token.

    If one of them is what kills workers, its next tries thus show which, and the others lose nothing.
    """

    def __init__(self) -> None:
        self.running: dict[str, Generation] = {}  # by request id: what the worker has been sent
        self.to_resume: dict[str, Generation] = {}
        self._on_trial: set[Generation] = set()  # resumed, and no token yet
        self._trials_end: float | None = None

    def due(self, now: float) -> Iterator[Generation]:
        """Move the requests whose turn has come to `running`."""
        if not self.to_resume:
            self._trials_end = None
            return
        self._trials_end = self._trials_end or now + _TRIALS_SECONDS
        may_hurry = now > self._trials_end
        for request_id, generation in list(islice(self.to_resume.items(), None if may_hurry else 1)):
            if not self._on_trial or (may_hurry and generation.num_lost_workers == 1):
                self.running[request_id] = self.to_resume.pop(request_id)
                self._on_trial.add(generation)
                yield generation

    def mark_healthy(self, generation: Generation) -> None:
        self._on_trial.discard(generation)

    def remove(self, generation: Generation) -> None:
        self.running.pop(generation.request.request_id, None)
        self.to_resume.pop(generation.request.request_id, None)
        self._on_trial.discard(generation)

    def note_loss(self) -> Generation | None:
        """Count the worker's loss against its requests. Returns the one, if any, that is now known to kill workers."""
        for generation in self.running.values():
            generation.num_lost_workers += 1
            generation.num_fruitless_tries = 0 if generation.has_advanced else generation.num_fruitless_tries + 1
            generation.has_advanced = False
        suspects = list(self._on_trial or self.running.values())
        if len(suspects) != 1:
            return None
        [suspect] = suspects
        suspect.num_lone_losses += 1
        is_guilty = suspect.num_fruitless_tries >= _MAX_FRUITLESS_TRIES or suspect.num_lone_losses >= _MAX_LONE_LOSSES
        return suspect if is_guilty else None
