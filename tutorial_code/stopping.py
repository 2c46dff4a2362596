"""Tokens to text as they come, and stop strings (chapter 5). This file needs no other package.

The other rules that end a row are in `engine/request.py`.
"""

from collections.abc import Callable, Sequence
from copy import copy

BROKEN = "\ufffd"  # what a tokenizer prints for bytes that are not, or not yet, a character


def find_stop(old: str, new: str, stops: Sequence[str]) -> tuple[int, str] | None:
    """The first stop string that `new` completes, and where in `old + new` it starts."""
    hits = [((old + new).find(stop, max(0, len(old) - len(stop) + 1)), stop) for stop in stops]
    return min((hit for hit in hits if hit[0] >= 0), default=None)


def held_back(text: str, stops: Sequence[str]) -> int:
    """How many characters at the end of the text could be the start of a stop string."""
    sizes = (n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
    return max(sizes, default=0)


def new_text(before: str, after: str) -> str:
    """What `after` has that `before` had not: all of it from the first character that differs."""
    same = 0
    while same < min(len(before), len(after)) and before[same] == after[same]:
        same += 1
    return after[same:]


class TextDecoder:
    """Turns each new token into the text that it adds, at a cost that does not grow.

    A token decoded alone can lose its leading space or be half a character. So we decode a short
    window that starts a little earlier, and release what the new token added to it.
    """

    _WINDOW = 16

    def __init__(self, decode: Callable[[list[int]], str], prompt_ids: Sequence[int] = ()) -> None:
        self._decode = decode
        self._window: list[int] = []
        for token_id in reversed(prompt_ids):
            if len(self._window) == self._WINDOW:
                break
            if self._prints(token_id):
                self._window.insert(0, token_id)
        self._shorten()
        self._seen = decode(self._window)
        if self._seen.endswith(BROKEN):  # the prompt ends inside a character: see where that began
            tail, self._window, self._seen = self._window, [], ""
            for token_id in tail:
                self.add(token_id)
            self.flush()

    def add(self, token_id: int) -> str:
        """The text that this token completes, which may be none."""
        if not self._prints(token_id):
            return ""
        self._window = [*self._window, token_id]  # a new list, so a shallow copy can go its own way
        text = self._decode(self._window)
        if text.endswith(BROKEN) and not text.startswith(self._seen.rstrip(BROKEN)):
            # Some tokenizers spoil a whole run of bytes if its end is broken, text that is out too.
            self._window, self._seen = [token_id], ""
            text = self._decode(self._window)
        whole = text.rstrip(BROKEN)  # the last character may still be waiting for its bytes
        if piece := new_text(self._seen, whole):
            self._seen = whole
        clean = whole == text
        if len(self._window) >= (self._WINDOW if clean else 2 * self._WINDOW):
            if not clean:  # a long run of bad bytes: only the last can still become a character
                piece += new_text(self._seen, text)[:-1]
            self._shorten()
            self._seen = self._decode(self._window).removesuffix(BROKEN)
        return piece

    def flush(self) -> str:
        """At the end of the text: the mark of a character that was never completed."""
        text = self._decode(self._window)
        piece, self._seen = new_text(self._seen, text), text
        return piece

    def _prints(self, token_id: int) -> bool:
        # False for a skipped special token, which must stay out of the window. The token is
        # decoded twice over, since some tokenizers drop a space at the start of a text.
        return self._decode([token_id, token_id]) != ""

    def _shorten(self) -> None:
        """Keep the last four tokens or so, starting at a whole character if there is one."""
        tails = [self._window[-size:] for size in range(4, 8)]
        self._window = next((t for t in tails if self._decode(t)[:1] != BROKEN), tails[0])


class StopStrings:
    """Passes text on, holding back whatever may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self.found: str | None = None
        self._held = ""

    def add(self, piece: str, *, may_stop: bool = True, last: bool = False) -> str:
        """The text that is now safe to show. Sets `found` if a stop string is complete."""
        text = self._held + piece
        if may_stop and (hit := find_stop(self._held, piece, self.stops)):
            self._held, self.found = "", hit[1]
            return text[: hit[0]]
        safe = len(text) if last else len(text) - held_back(text, self.stops)
        self._held = text[safe:]
        return text[:safe]


class RowText:
    """One row's text: a `TextDecoder`, followed by `StopStrings`."""

    def __init__(
        self, decode: Callable[[list[int]], str], prompt_ids: Sequence[int], stops: Sequence[str]
    ) -> None:
        self._decoder, self._stops = TextDecoder(decode, prompt_ids), StopStrings(stops)
        self.pieces: list[str] = []

    @property
    def stop_found(self) -> str | None:
        return self._stops.found

    def add(self, token_id: int | None, *, may_stop: bool, last: bool) -> str:
        """The text that can be shown after this token. None stands for one that is not shown."""
        text = "" if token_id is None else self._decoder.add(token_id)
        if last:
            text += self._decoder.flush()
        self.pieces.append(self._stops.add(text, may_stop=may_stop, last=last))
        return self.pieces[-1]

    def fork(self) -> "RowText":
        forked = copy(self)
        forked._decoder, forked._stops = copy(self._decoder), copy(self._stops)
        forked.pieces = list(self.pieces)
        return forked
