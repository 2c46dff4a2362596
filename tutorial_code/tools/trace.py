"""Where the time and the work of a call went (chapter 6)."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise

import torch

from ..engine.results import Event


@dataclass
class Timeline:
    """When things happened to one row of the continuous loop, by `time.perf_counter`."""

    arrived: float
    seated: float | None = None  # for the first time; None if it never needed a seat
    tokens: list[float] = field(default_factory=list)

    @property
    def wait(self) -> float | None:
        return None if self.seated is None else self.seated - self.arrived

    @property
    def time_to_first_token(self) -> float | None:
        return self.tokens[0] - self.arrived if self.tokens else None

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.tokens)]


@dataclass(kw_only=True, repr=False)
class Trace:
    """Pass one as `trace=` to any loop, which resets it and fills it in.

    Prefill, cache set-up and decoding add up to the loop. The total adds the work around the
    loop, such as tokenising. Time that a stream's reader spends between events is not counted,
    and neither is time that the continuous loop spends with nothing to do.
    """

    prefill_seconds: float = 0.0
    cache_seconds: float = 0.0
    decode_seconds: float = 0.0
    loop_seconds: float = 0.0
    total_seconds: float = 0.0
    first_token_seconds: float | None = None
    prefill_tokens: int = 0  # real tokens that prefill ran through the model
    tokens_computed: int = 0  # next-token predictions made, for finished rows and drafts too
    tokens_visible: int = 0  # those that ended up in a result
    tokens_drafted: int = 0
    tokens_accepted: int = 0
    tokens_shared: int = 0  # found in another row or a prompt cache, and so not computed
    preemptions: int = 0
    step_rows: list[list[int]] = field(default_factory=list)  # by step: the rows in its batch
    token_ids: list[list[int]] = field(default_factory=list)  # by row: all its new ids
    stop_steps: list[int | None] = field(default_factory=list)  # by row: its length if it stopped
    timelines: list[Timeline] = field(default_factory=list)  # by row, in the continuous loop only

    @property
    def steps(self) -> int:
        return len(self.step_rows)

    @property
    def acceptance_rate(self) -> float | None:
        """The share of drafted tokens that were accepted; None if none was drafted."""
        return self.tokens_accepted / self.tokens_drafted if self.tokens_drafted else None

    def _table(self) -> list[tuple[str, str]]:
        seconds = {
            "prefill": self.prefill_seconds,
            "cache set-up": self.cache_seconds,
            "decoding": self.decode_seconds,
            "loop": self.loop_seconds,
            "whole call": self.total_seconds,
            "first token": self.first_token_seconds,
        }
        table = [(name, "-" if s is None else f"{s:.3f} s") for name, s in seconds.items()]
        table += [
            ("steps", str(self.steps)),
            ("tokens prefilled", str(self.prefill_tokens)),
            ("tokens computed", str(self.tokens_computed)),
            ("tokens visible", str(self.tokens_visible)),
        ]
        if self.tokens_drafted:
            table.append(("drafts accepted", f"{self.tokens_accepted} of {self.tokens_drafted}"))
        if self.tokens_shared or self.preemptions:
            table.append(("tokens shared", str(self.tokens_shared)))
            table.append(("preemptions", str(self.preemptions)))
        return table

    def __repr__(self) -> str:
        return "\n".join(f"{name:<17}{value:>12}" for name, value in self._table())

    def _repr_html_(self) -> str:
        rows = "".join(f"<tr><th>{name}</th><td>{value}</td></tr>" for name, value in self._table())
        return f"<table>{rows}</table>"


class Recorder:
    """Fills a trace for a loop. Given none, it keeps no lists and never waits for a GPU."""

    def __init__(self, trace: Trace | None, device: torch.device) -> None:
        if not isinstance(trace, Trace | None):
            raise TypeError(f"trace must be a Trace or None, got {trace!r}")
        self._wanted, self._device = trace is not None, device
        self.trace = trace or Trace()
        vars(self.trace).update(vars(Trace()))
        self._lap_start = self.now()
        self._phase = "total_seconds"

    def now(self) -> float:
        if self._wanted and self._device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(self._device)  # a GPU runs behind the Python code
        return time.perf_counter()

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Count this block as "prefill", "cache" or "decode", and not as the one around it."""
        self._lap()
        outer, self._phase = self._phase, f"{phase}_seconds"
        try:
            yield
        finally:
            self._lap()
            self._phase = outer

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Do not count this block at all."""
        self._lap()
        try:
            yield
        finally:
            self._lap_start = self.now()

    def arrived(self, when: float, rows: int) -> None:
        if self._wanted:
            self.trace.timelines += [Timeline(when) for _ in range(rows)]

    def seated(self, row: int) -> None:
        if row < len(self.trace.timelines) and self.trace.timelines[row].seated is None:
            self.trace.timelines[row].seated = self.now()

    def prefill(self, tokens: int) -> AbstractContextManager[None]:
        """Count this block as the reading of so many prompt tokens."""
        self.trace.prefill_tokens += tokens
        return self.timing("prefill")

    def step(self, rows: Sequence[int], drafted: int = 0, forced: int = 0) -> None:
        """Note one step, which predicts a token for each of these rows, and any others."""
        self.trace.tokens_computed += len(rows) + drafted + forced
        self.trace.tokens_drafted += drafted
        if self._wanted:
            self.trace.step_rows.append(list(rows))

    def token(self, row: int, token_id: int | None, *, stops: bool, visible: bool = True) -> None:
        if not self._wanted:
            return
        trace = self.trace
        while len(trace.token_ids) <= row:
            trace.token_ids.append([])
            trace.stop_steps.append(None)
        if token_id is None:
            return
        if trace.first_token_seconds is None:
            self._lap()
            trace.first_token_seconds = trace.total_seconds
        trace.token_ids[row].append(token_id)
        trace.tokens_visible += visible
        if stops:
            trace.stop_steps[row] = len(trace.token_ids[row])

    def watch(self, events: Generator[Event, None, None]) -> Generator[Event, None, None]:
        """Pass a loop's events on, with the clock running only while the loop does."""
        if not self._wanted:
            return events
        self._lap()

        def watched() -> Generator[Event, None, None]:
            with closing(events):
                while True:
                    self._lap_start = self.now()
                    with self.timing("decode"):
                        if (event := next(events, None)) is None:
                            return
                        stops = bool(event.completion and event.completion.finish_reason == "stop")
                        self.token(event.row, event.token_id, stops=stops)
                        if self.trace.timelines and event.token_id is not None:
                            self.trace.timelines[event.row].tokens.append(event.time)
                    yield event

        return watched()

    def _lap(self) -> None:
        now = self.now()
        seconds, self._lap_start = now - self._lap_start, now
        self.trace.total_seconds += seconds
        if self._phase != "total_seconds":
            self.trace.loop_seconds += seconds
            vars(self.trace)[self._phase] += seconds
