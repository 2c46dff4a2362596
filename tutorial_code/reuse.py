"""How a call uses a `PromptCache`, which the core knows only as a `KeyStore`. Skip this at first.

A loop makes two moves. With no prompt cache, both do nothing:

    runner = Runner(model, prompt_cache=prompt_cache)
    cache = runner.new_cache(sequences, limit)
    runner.reuse.restore(cache, sequences)  # each row gets the longest start that was kept
    logits = runner.feed(sequences, cache)  # so this runs only the rest
    runner.reuse.save(cache, place, sequences[place])
"""

import reprlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, runtime_checkable

from .cache import Keys
from .models.fingerprint import Fingerprint
from .models.ready import ReadyModel
from .tools.trace import Recorder


@runtime_checkable
class KeyStore(Protocol):
    """Keys that outlive a call."""

    def open(self, fingerprint: Fingerprint) -> object:
        """A ticket for the other two methods. They do nothing once the store has started afresh."""

    def find(self, ticket: object, ids: Sequence[int], start: int) -> list[Keys]:
        """The keys of `ids[start:]`, in pieces, as far as they are held. Only read them."""

    def add(self, ticket: object, ids: Sequence[int], read: Callable[[int], Keys]) -> None:
        """Keep a copy of the keys of these ids. `read(start)` gives them from that position on."""


class CopyableCache(Protocol):
    """A loop's cache, whose keys can be copied out and in."""

    lengths: list[int]

    def read(self, row: int, start: int) -> Keys: ...

    def extend(self, row: int, pieces: Sequence[Keys]) -> None: ...


class Reuse:
    """One call's dealings with a store. They end for good if the model changes during the call."""

    def __init__(self, store: KeyStore | None, model: ReadyModel, recorder: Recorder) -> None:
        if store is not None and (isinstance(store, type) or not isinstance(store, KeyStore)):
            raise TypeError(f"prompt_cache must be a PromptCache(), got {reprlib.repr(store)}")
        self._store, self._model, self._recorder = store, model, recorder
        self._fingerprint: Fingerprint | None = None
        self._ticket: object = None
        self.has_unchecked_keys = False  # `Runner.feed` sets this

    @property
    def is_on(self) -> bool:
        return self._store is not None

    def restore(self, cache: CopyableCache, sequences: Sequence[Sequence[int]]) -> None:
        """Lengthen each row with kept keys. Its last token is left to run, for its logits."""
        self.check_model()
        if self._store is None:
            return
        before = list(cache.lengths)
        with self._recorder.timing("cache"):
            for place, (ids, held) in enumerate(zip(sequences, before, strict=True)):
                if pieces := self._store.find(self._ticket, ids[:-1], held):
                    cache.extend(place, pieces)
        self._recorder.trace.tokens_shared += sum(cache.lengths) - sum(before)

    def save(self, cache: CopyableCache, place: int, ids: Sequence[int]) -> None:
        """Keep the keys that a row holds of these ids. All layers must have written them."""
        if self.has_unchecked_keys:
            self.check_model()
        if self._store is not None:
            self._store.add(self._ticket, ids[: cache.lengths[place]], partial(cache.read, place))

    def check_model(self) -> None:
        """A stream calls this at each step: its reader may change the model and change it back."""
        if self._store is None:
            return
        now = self._model.fingerprint()
        if self._fingerprint is None:
            self._ticket, self._fingerprint = self._store.open(now), now
        elif self._fingerprint.difference(now):
            self._store = None
        self.has_unchecked_keys = False
