"""Timing and printing. Contenders take turns, so that a busy spell slows them all alike."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers


@dataclass
class Timed:
    """What a contender returns if it times itself, for instance to leave out its start-up."""

    seconds: float


@dataclass
class Result:
    seconds: list[float]
    output: Any

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        unit, scale = ("s", 1) if max(self.seconds) >= 0.999 else ("ms", 1000)
        low, high = min(self.seconds) * scale, max(self.seconds) * scale
        return f"{self.median * scale:.3g} {unit} ({low:.3g} to {high:.3g})"


def race(
    contenders: Mapping[str, Callable[[Any], Any]], work: Any, warm_up: Any, repeats: int
) -> dict[str, Result]:
    """Give each contender `warm_up` once, untimed, and then `work` in each of `repeats` rounds."""
    for run in contenders.values():
        run(warm_up)
    results = {name: Result([], None) for name in contenders}
    for turn in range(repeats):
        for name in reversed(list(contenders)) if turn % 2 else contenders:
            start = time.perf_counter()
            output = results[name].output = contenders[name](work)
            seconds = time.perf_counter() - start
            results[name].seconds.append(output.seconds if isinstance(output, Timed) else seconds)
    return results


def print_race(title: str, results: Mapping[str, Result]) -> None:
    """Each contender's time over the first one's, and for how many rows their tokens agree."""
    first = next(iter(results.values()))
    rows = []
    for name, result in results.items():
        same = ""
        if isinstance(result.output, list) and result is not first:
            agree = sum(a == b for a, b in zip(result.output, first.output, strict=True))
            same = f"{agree} of {len(first.output)}"
        rows.append([name, result, f"{result.median / first.median:.2f}", same])
    print_table(title, ["Contender", "Median (range)", "Time ratio", "Rows the same"], rows)


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, without the columns that are empty."""
    used = [i for i in range(len(header)) if any(str(row[i]) for row in rows)]
    lines = [[str(row[i]) for i in used] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n### {title}\n")
    for line in lines:
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        print(f"| {' | '.join(cells)} |", flush=True)


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text("utf-8")) if info.exists() else None
    memory = "unknown"
    with suppress(RuntimeError, OSError):  # psutil can fail on macOS
        memory = f"{psutil.virtual_memory().total / 2**30:.0f}"
    return (
        f"{named[1] if named else platform.processor()} "
        f"({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads, "
        f"{memory} GiB, {platform.system()}; "
        f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"transformers {transformers.__version__}"
    )
