"""How many workers there are, where they run, and how requests find them."""

import re
from dataclasses import dataclass

from whimbrel.core.errors import StartupError
from whimbrel.core.settings import Settings, flag_name, number, one_of, option, whole_number

_PORT = whole_number(1, 65535)


@dataclass(frozen=True)
class ClusterSettings(Settings):
    num_workers: int = option(1, "engines behind the one API, each on its own cores", whole_number(1, 4096))
    router_policy: str = option(
        "kv",
        "kv (by what each worker has cached and has to do), round-robin or least-loaded",
        one_of("kv", "round-robin", "least-loaded"),
    )
    ray_address: str | None = option(None, "run the workers on this Ray cluster: HOST:PORT or auto")
    max_queued_requests: int = option(
        2048, "requests that may wait beyond those the workers run at once; more get 429", whole_number(0)
    )
    hang_timeout: float = option(
        5.0, "seconds after which a worker that neither answers nor computes is restarted", number(1, 86400)
    )
    step_timeout: float = option(
        600.0, "seconds after which a worker that computes but does not answer is restarted", number(1, 86400)
    )
    router_port: int | None = option(None, "serve Dynamo's /find_best_worker and /debug routes on this port", _PORT)
    base_kv_events_port: int | None = option(None, "publish worker N's KV events on this port plus N", _PORT)
    base_metrics_port: int | None = option(None, "publish worker N's load on this port plus N", _PORT)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_port_ranges(self, self.num_workers)

    @property
    def is_published(self) -> bool:
        return bool(self.router_port or self.base_kv_events_port or self.base_metrics_port)


def _hosts(value: str | list[str] | tuple[str, ...]) -> tuple[str, ...]:
    hosts = (value,) if isinstance(value, str) else tuple(value)
    if not hosts or not all(
        re.fullmatch(r"[A-Za-z0-9][\w.-]*|[0-9a-fA-F]*(:[0-9a-fA-F.]*){2,}", each) for each in hosts
    ):
        raise ValueError("must be host names or addresses, without ports")
    return hosts


@dataclass(frozen=True)
class RouterSettings(Settings):
    """Of the router that runs alone. The defaults are those of Dynamo's example."""

    host: str = option("127.0.0.1", "address to listen on")
    router_port: int = option(7000, "port to listen on", whole_number(0, 65535), ("--port",))
    num_workers: int = option(2, "workers to follow", whole_number(1, 4096))
    block_size: int = option(32, "tokens in a KV block of the workers", whole_number(1, 65536))
    worker_hosts: tuple[str, ...] = option(
        ("127.0.0.1",), "one host for all workers, or one each (default: this one)", _hosts
    )
    base_kv_events_port: int = option(5557, "worker N publishes its KV events on this port plus N", _PORT)
    base_metrics_port: int = option(5657, "worker N publishes its load on this port plus N", _PORT)
    base_replay_port: int | None = option(None, "vLLM worker N replays missed events on this port plus N", _PORT)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_port_ranges(self, self.num_workers)
        if len(self.worker_hosts) not in (1, self.num_workers):
            raise StartupError(f"--worker-hosts names {len(self.worker_hosts)} hosts; name 1 or {self.num_workers}.")

    def address(self, worker_id: int, base_port: int) -> str:
        host = self.worker_hosts[worker_id % len(self.worker_hosts)]
        return f"tcp://{f'[{host}]' if ':' in host else host}:{base_port + worker_id}"


def _check_port_ranges(settings: Settings, num_workers: int) -> None:
    for name, port in vars(settings).items():
        if name.startswith("base_") and port and port + num_workers > 65536:
            raise StartupError(f"{flag_name(name)} {port} leaves no room for {num_workers} ports; choose a lower one.")
