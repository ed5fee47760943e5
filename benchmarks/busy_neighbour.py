"""All threads against one, while another process keeps one of the cores busy.

python benchmarks/busy_neighbour.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import os
import statistics
import subprocess
import sys

from thread_scaling import step_seconds

from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine


def main() -> None:
    engine = Engine(open_checkpoint(sys.argv[1]), EngineSettings(speculation="off", enable_prefix_caching=False))
    ops = engine.runner.ops
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            os.sched_setaffinity(neighbour.pid, [max(os.sched_getaffinity(0))])
            for num_threads in (1, ops.num_threads) * 2:
                ops.pool = ops.core.ThreadPool(num_threads)
                prefill, *steps = step_seconds(engine)
                print(f"{num_threads} threads: prefill {prefill:.2f} s, decode {1000 * statistics.mean(steps):.1f} ms")
        finally:
            neighbour.kill()


if __name__ == "__main__":
    main()
