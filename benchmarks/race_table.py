"""Make the tables of docs/performance.md from result files, which have a line for each timed run.

python benchmarks/race_table.py benchmarks/results/zen3.csv    # one CPU: seconds and leads
python benchmarks/race_table.py benchmarks/results/*.csv       # several: the leads side by side
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

OWN, SAME_FILE = "Whimbrel", "Whimbrel on the GGUF"
GGUF_PEERS = ("llama.cpp", "ik_llama.cpp")
PEERS = (*GGUF_PEERS, "OpenVINO")
WEIGHTS = {"16": "16 bits", "int8": "8 bits", "int4": "4 bits"}

Times = dict[str, list[float]]  # of each engine's rounds


def read(path: Path) -> tuple[str, dict[tuple[str, str], Times]]:
    """The commits, and the times of each workload and size of weights."""
    lines = list(csv.DictReader(path.read_text("utf-8").splitlines()))
    races: dict[tuple[str, str], Times] = defaultdict(lambda: defaultdict(list))
    for line in lines:
        races[line["workload"], WEIGHTS[line["weights"]]][line["engine"]].append(float(line["seconds"]))
    return ", ".join(dict.fromkeys(line["commit"] for line in lines)), races


def lead(times: Times, ours: str) -> str:
    peers = [seconds for peer in (PEERS if ours == OWN else GGUF_PEERS) for seconds in times.get(peer, ())]
    if not peers or ours not in times:
        return ""
    ratio = min(peers) / min(times[ours])
    return f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|-" * len(header) + "|", *lines[1:]])


def one_cpu(path: Path) -> str:
    engines, rows = (OWN, SAME_FILE, *PEERS), []
    for key, times in read(path)[1].items():
        best = [f"{min(times[engine]):.2f}" if engine in times else "" for engine in engines]
        rows.append([*key, str(min(map(len, times.values()))), *best, lead(times, OWN), lead(times, SAME_FILE)])
    return markdown(["Workload", "Weights", "Rounds", *engines, "Lead", "Lead on the GGUF"], rows)


def side_by_side(paths: list[Path]) -> str:
    commits, cpus = zip(*map(read, paths), strict=True)
    rows = [["Commit", "", *commits]]
    for key in sorted({key for races in cpus for key in races}):
        rows.append([*key, *(lead(races.get(key, {}), OWN) or lead(races.get(key, {}), SAME_FILE) for races in cpus)])
    return markdown(["Workload", "Weights", *(path.stem for path in paths)], rows)


if __name__ == "__main__":
    files = list(map(Path, sys.argv[1:]))
    print(one_cpu(files[0]) if len(files) == 1 else side_by_side(files))
