"""A request's settings, once `arguments.py` has checked them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..decoding.processors import BoundConstraint, RowProcessor
from ..reuse.prefix import Prefix
from ..sampling import Sampling

GREEDY = Sampling(temperature=0)


@dataclass(frozen=True, kw_only=True)
class RequestOptions:
    """All that one request needs to know. Nothing in it refers to another request."""

    max_new_tokens: int
    open_ended: bool  # the caller gave None, so `max_new_tokens` is the room in the context
    min_new_tokens: int
    sampling: Sampling
    seed: int  # where the request's random numbers start
    top_logprobs: int
    processors: tuple[RowProcessor, ...]
    constraint: BoundConstraint | None  # it is also the last of `processors`
    stop_ids: Mapping[int, int | str]  # an id that ends the row -> the `stop_reason` to report
    stop_strings: tuple[str, ...]
    decode: Callable[[list[int]], str] | None  # None if there is no tokenizer
    n: int
    vocab_size: int
    prefix: Prefix | None  # of one row, which holds the start of the prompt
    use_cache: bool
    window: int | None
    sinks: int
