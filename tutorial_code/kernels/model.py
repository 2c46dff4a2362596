"""The model of `load(backend="numba")`. It takes all of a step's tokens as one list, with no pads."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..cache import KVCache, Slots
from ..checks import check_ids, check_int
from ..models.configs import head_sizes
from ..models.llama import Llama
from ..models.packable import Packable, refuse_packed
from ..models.protocol import UnsupportedError
from ..steps import Step
from . import team
from .forward import Sizes, Work
from .lanes import LANES
from .places import find_places
from .plan import cut, plan
from .reading import Fetch, read_weights
from .weights import Array, filled_up

# Python sees a Ctrl-C only between two calls of the kernels. So a long pass takes several calls,
# each of about this many multiplications, which is a fraction of a second.
MOST_WORK = 10**10


class KernelLlama(Packable):
    """`Llama`, on our own kernels. A token's logits have the same bits however it is run."""

    __getstate__ = _save_to_state_dict = refuse_packed
    packed_dtype = torch.float32

    def __init__(self, empty: Llama, fetch: Fetch, quantize: str | None) -> None:
        super().__init__()
        self.config, self.cache_bytes_per_token = empty.config, empty.cache_bytes_per_token
        self.vocab_size, self.context_length = empty.vocab_size, empty.context_length
        self.bos_id, self.eos_ids = empty.bos_id, empty.eos_ids
        self.packed_weights = sum(p.numel() for p in empty.parameters()) - empty.embed.weight.numel()
        H, Hkv, D = head_sizes(self.config)
        if H % Hkv or D % 2:
            raise UnsupportedError(f"{H} heads of size {D} on {Hkv} key/value heads")
        eps, gain = float(self.config.rms_norm_eps), float(empty.rope.gain)
        self._sizes = Sizes(self.config.hidden_size, H, Hkv, D, eps, gain)
        self._weights = w = read_weights(empty, fetch, quantize)
        self._products = w.qkv, w.out, w.gate_up, w.down, w.head
        self._panels = tuple(matrices.codes.shape[1] for matrices in self._products)
        self._layers = len(w.windows)

        places, _ = find_places(KVCache(1, 1), [0], [range(1)], self._layers, Hkv, D)
        jobs = plan(1, 1, 1, self._layers, Hkv, self._panels)
        team.compile_for(jobs, self._sizes, w, self._new_work([0], [0], 1, 1), places)

    @property
    def weight_bytes(self) -> int:
        """What the linear layers take, and so what each step reads."""
        arrays = [array for matrices in self._products for array in matrices[:3]]
        return sum(array.nbytes for array in arrays if array is not None)

    def forward_unpadded(self, step: Step) -> Tensor:
        columns = [range(max(step.keep - len(span), 0), step.keep) for span in step.spans]
        return self._run(step.tokens, step.spans, step.rows, step.cache, columns, step.keep)

    def forward(self, ids: Tensor, positions: Tensor, cache: Any = None, keep: int = 1) -> Tensor:
        """The same for a padded batch [B, T], as `protocol.py` has it. A pad's logits are 0."""
        if ids.ndim != 2 or ids.shape != positions.shape:
            raise ValueError(f"ids {list(ids.shape)} and positions {list(positions.shape)} must both be [B, T]")
        rows = list(range(len(ids) if cache is None else len(cache.lengths)))
        if isinstance(cache, Slots):
            cache, rows = cache.cache, cache.rows
        if len(rows) != len(ids):
            raise ValueError(f"positions has shape {list(ids.shape)}; the cache has {len(rows)} rows")
        tokens, spans, columns = [], [], []
        keep = min(check_int("keep", keep, 1), ids.shape[1])
        for row_ids, row_positions in zip(ids.tolist(), positions.tolist(), strict=True):
            real = [t for t, position in enumerate(row_positions) if position >= 0]
            given = [row_positions[t] for t in real]
            spans.append(range(given[0], given[0] + len(given)) if given else range(0))
            if given != list(spans[-1]):
                raise ValueError(f"backend='numba' needs a row's positions to count up, got {given}")
            tokens.append([row_ids[t] for t in real])
            columns.append([t - ids.shape[1] + keep for t in real if t >= ids.shape[1] - keep])
        return self._run(tokens, spans, rows, cache, columns, keep)

    def sliding_caches(self, window: int, sinks: Any) -> NoReturn:
        raise ValueError("backend='numba' does not support window: load with the default backend")

    def _run(
        self,
        tokens: Sequence[Sequence[int]],
        spans: Sequence[range],
        rows: Sequence[int],
        cache: Any,
        columns: Sequence[Sequence[int]],
        keep: int,
    ) -> Tensor:
        """Logits [B, keep, V]. A row's last tokens fill its `columns` of those."""
        ids: list[int] = []
        kept: list[int] = []
        for row_ids, span, row_columns in zip(tokens, spans, columns, strict=True):
            if len(row_ids) != len(span):
                raise ValueError(f"a row has {len(row_ids)} ids for positions {span}")
            ids += row_ids
            kept += range(len(ids) - len(row_columns), len(ids))
        ids = check_ids("ids", ids, self.vocab_size)
        if cache is None:
            cache, rows = KVCache(len(spans), max(map(len, spans), default=0)), range(len(spans))
        active = {row: span for row, span in zip(rows, spans, strict=True) if span}

        found = np.zeros((0, self.vocab_size), np.float32)
        if ids:
            found = self._pass(ids, kept, cache, [r for r, s in zip(rows, spans, strict=True) if s], [s for s in spans if s])
            cache.lengths = [active[r].stop if r in active else n for r, n in enumerate(cache.lengths)]
        if len(kept) < len(spans) * keep:
            logits = np.zeros((len(spans) * keep, self.vocab_size), np.float32)
            logits[[b * keep + c for b, wanted in enumerate(columns) for c in wanted]] = found
            found = logits
        return torch.from_numpy(found.reshape(len(spans), keep, self.vocab_size))

    def _pass(
        self, ids: list[int], kept: list[int], cache: Any, rows: list[int], spans: list[range]
    ) -> Array:
        s, threads, longest = self._sizes, torch.get_num_threads(), max(span.stop for span in spans)
        if longest > self.context_length:
            raise ValueError(f"position {longest - 1} is past the model's context of {self.context_length}")
        places, _held = find_places(cache, rows, spans, self._layers, s.Hkv, s.D)
        work = self._new_work(ids, kept, threads, longest)
        jobs = plan(len(ids), len(kept), threads, self._layers, s.Hkv, self._panels)
        per_token = self.packed_weights + 2 * self._layers * s.H * s.D * longest
        for first, end in cut(len(jobs), 1 + len(ids) * per_token // (MOST_WORK * threads)):
            team.run(jobs, first, end, threads, s, self._weights, work, places)
        return work.logits[:, : self.vocab_size]

    def _new_work(self, ids: list[int], kept: list[int], threads: int, longest: int) -> Work:
        s, N = self._sizes, len(ids)
        qkv, C, gate_up, _, V = (panels * LANES for panels in self._panels)

        def zeros(width: int) -> Array:  # what fills up a width must stay 0
            return np.zeros((N, width), np.float32)

        return Work(
            ids=np.array(ids, np.int64),
            kept=np.array(kept, np.int64),
            cos=zeros(s.D // 2),
            sin=zeros(s.D // 2),
            x=zeros(C),
            normed=zeros(C),
            qkv=zeros(qkv),
            attended=zeros(filled_up(s.H * s.D)),
            gate_up=zeros(gate_up),
            gated=zeros(gate_up // 2),
            logits=np.empty((len(kept), V), np.float32),
            scores=np.empty((threads, s.H // s.Hkv, filled_up(longest)), np.float32),
        )
