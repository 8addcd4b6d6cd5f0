"""Times Tapwell beside tuned dlt and the bare download, and verifies what each loaded.

Every timing is a whole process, started in a folder that holds only its definition.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
TAPWELL = Path(sys.executable).with_name("tapwell")


@dataclass(frozen=True)
class Workload:
    rows: int
    shape: str
    style: str
    size: int
    latency_ms: int = 0
    goal: float | None = None  # Times as fast as dlt. With none, dlt is not run.

    def __str__(self) -> str:
        slow = f", {self.latency_ms} ms a request" if self.latency_ms else ""
        return f"{self.rows:,} {self.shape} rows, {self.style}, pages of {self.size:,}{slow}"


WORKLOADS = {
    "flat": Workload(1_000_000, "flat", "cursor", 1000, goal=8),
    "nested": Workload(200_000, "nested", "offset", 1000, goal=6),
    "wide": Workload(100_000, "wide", "page", 1000, goal=4),
    "slow": Workload(60_000, "flat", "offset", 100, latency_ms=50, goal=10),
    "small": Workload(100, "flat", "cursor", 100, goal=2),
    "huge": Workload(10_000_000, "flat", "cursor", 1000),
}
PAGING = {
    "cursor": {"type": "cursor", "param": "cursor", "next": "next"},
    "offset": {"type": "offset", "param": "offset", "total": "total"},
    "page": {"type": "page", "param": "page"},
}


@dataclass(frozen=True)
class Timing:
    seconds: float
    megabytes: float


def measure(command: list[object]) -> Timing:
    """Peak memory is that of the largest process, which understates dlt and its workers."""
    started = time.perf_counter()
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command} ended with status {process.returncode}.")
    return Timing(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def verify(database: Path, url: str, workload: Workload, *, every_field: bool) -> None:
    # In a process of its own: a child starts with its parent's memory on its account.
    subprocess.run(
        [sys.executable, HERE / "verify.py", database, url, str(workload.rows), str(every_field)], check=True
    )


def write_project(folder: Path, tables: dict[str, object]) -> None:
    (folder / "sources").mkdir(exist_ok=True)
    (folder / "tapwell.yaml").touch()
    (folder / "sources" / "api.yaml").write_text(json.dumps({"tables": tables}))


def with_tapwell(url: str, workload: Workload, folder: Path, *, as_library: bool = False) -> Timing:
    paging = PAGING[workload.style] | {"size_param": "limit", "size": workload.size}
    write_project(folder, {"items": {"path": url, "rows": "data", "paging": paging, "key": "id"}})
    library = [sys.executable, "-c", "import sys, tapwell; tapwell.Project(sys.argv[1]).sync()", folder]
    timing = measure(library if as_library else [TAPWELL, "-C", folder, "sync"])
    verify(folder / "data.duckdb", url, workload, every_field=True)
    return timing


def with_dlt(python: str, url: str, workload: Workload, folder: Path) -> Timing:
    timing = measure([python, HERE / "with_dlt.py", url, workload.size, folder, "tuned"])
    verify(folder / "out.duckdb", url, workload, every_field=False)
    return timing


def median(repeats: int, run: Callable[[Path], Timing]) -> Timing:
    timings = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            timings.append(run(Path(folder)))
    return Timing(statistics.median(t.seconds for t in timings), max(t.megabytes for t in timings))


def compare(base_url: str, workload: Workload, options: argparse.Namespace) -> list[str]:
    url = f"{base_url}/{workload.rows}/{workload.latency_ms}/{workload.shape}/{workload.style}"
    repeats = options.repeats if workload.goal else 1
    # This goes first, which also lets the server build its records.
    download = [sys.executable, HERE / "download.py", url, workload.size, workload.rows]
    bare = median(repeats, lambda _: measure(download))
    cli = median(repeats, lambda folder: with_tapwell(url, workload, folder))
    library = median(repeats, lambda folder: with_tapwell(url, workload, folder, as_library=True))
    cells = [str(workload), f"{bare.seconds:.2f} s", f"{cli.seconds:.2f} s", f"{library.seconds:.2f} s"]
    cells.append(f"{max(cli.megabytes, library.megabytes):.0f} MB")
    if not (workload.goal and options.dlt_python):
        return [*cells, "", "", ""]
    dlt = median(repeats, lambda folder: with_dlt(options.dlt_python, url, workload, folder))
    ratio = f"{dlt.seconds / cli.seconds:.1f}x (goal {workload.goal:g}x)"
    return [*cells, f"{dlt.seconds:.2f} s", f"{dlt.megabytes:.0f} MB", ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"Any of: {', '.join(WORKLOADS)}.")
    parser.add_argument("--dlt-python", help="A Python that has dlt. Left out, dlt is not run.")
    parser.add_argument("--repeats", type=int, default=3, help="The median is reported.")
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    print("| Workload | Bare download | Command | Library | Memory | Tuned dlt | Its memory | Speed-up |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    with subprocess.Popen([sys.executable, HERE / "api.py"], stdout=subprocess.PIPE, text=True) as server:
        try:
            base_url = server.stdout.readline().strip()
            for name in options.names or WORKLOADS:
                print(f"| {' | '.join(compare(base_url, WORKLOADS[name], options))} |", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
