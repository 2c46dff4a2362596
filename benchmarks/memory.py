"""Peak memory of a fresh process that loads the model and generates."""

import re
import statistics
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

import psutil

from .harness import print_table
from .workloads import GRANITE, Work, ours, run_ours, run_theirs, theirs

CONTENDERS = {
    "ours": lambda: run_ours(ours()),
    "ours, 4 bytes a weight": lambda: run_ours(ours(half=False)),
    "ours, int8": lambda: run_ours(ours(quantize="int8")),
    "our kernels": lambda: run_ours(ours(backend="numba")),
    "our kernels, int8": lambda: run_ours(ours(backend="numba", quantize="int8")),
    "our kernels, int4": lambda: run_ours(ours(backend="numba", quantize="int4")),
    "transformers": lambda: run_theirs(theirs()),
}
ON_GRANITE = {
    "ours, on Granite": lambda: run_ours(ours(GRANITE)),
    "transformers, on Granite": lambda: run_theirs(theirs(GRANITE)),
}


def peak_bytes() -> int:
    if sys.platform == "linux":  # getrusage would report the parent's peak, if that is higher
        return 1024 * int(re.findall(rb"VmHWM:\s+(\d+)", Path("/proc/self/status").read_bytes())[0])
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_memory(repeats: int, names: Collection[str] = CONTENDERS) -> None:
    """The last of the names is transformers."""
    peaks: dict[str, list[float]] = {name: [] for name in names}
    for name in [*names] * repeats:
        command = [sys.executable, "-m", __name__, name]
        done = subprocess.run(
            command, cwd=Path(__file__).parents[1], capture_output=True, check=True
        )
        peaks[name].append(int(done.stdout) / 2**20)
    reference = statistics.median(peaks[[*names][-1]])
    rows = [
        [
            name,
            f"{middle:,.0f} MiB ({min(mib):,.0f} to {max(mib):,.0f})",
            f"{middle / reference:.2f}",
        ]
        for name, mib in peaks.items()
        for middle in [statistics.median(mib)]
    ]
    header = ["Contender", "Median (range)", "Against transformers"]
    print_table("Peak memory: load, then 1 row of 64 new tokens", header, rows)


if __name__ == "__main__":
    (CONTENDERS | ON_GRANITE)[sys.argv[1]]()(Work.of(32, [64]))
    print(peak_bytes())
