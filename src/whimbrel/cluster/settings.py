"""How many workers there are, where they run, and how requests find them."""

from dataclasses import dataclass

from whimbrel.core.settings import Settings, number, option, whole_number


@dataclass(frozen=True)
class ClusterSettings(Settings):
    num_workers: int = option(1, "engines behind the one API, each on its own cores", whole_number(1, 4096))
    max_queued_requests: int = option(
        2048, "requests that may wait beyond those the workers run at once; more get 429", whole_number(0)
    )
    hang_timeout: float = option(
        5.0, "seconds after which a worker that neither answers nor computes is restarted", number(1, 86400)
    )
    step_timeout: float = option(
        600.0, "seconds after which a worker that computes but does not answer is restarted", number(1, 86400)
    )
