"""The records that the scheduler, the page manager and the model runner pass to one another."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar


@dataclass(eq=False)
class Seq:
    """Token ids, and the pages that hold their keys and values. A `Request` is one."""

    ids: list[int]
    request_id: int = 0  # these two are the `request` and the `row` of an `Event`
    row: int = 0
    num_computed_tokens: int = 0  # how many of the ids have their keys in the pages
    page_table: list[int] = field(default_factory=list)
    page_hashes: list[bytes] = field(default_factory=list)
    # What the model keeps outside the pages, such as a recurrent state, by the number of ids read.
    model_states: dict[int, Any] = field(default_factory=dict)
    cacheable: bool = True  # whether other sequences with the same ids would have the same keys
    use_cache: bool = True  # if not, it takes no pages, and every pass runs all of its ids
    window: int | None = None  # a token sees only this many last tokens, and the first `sinks`
    sinks: int = 0


class DraftToken(NamedTuple):
    token_id: int
    probs: Any = None  # the distribution [V] that it was drawn from; None if it was certain


S = TypeVar("S", bound=Seq)


@dataclass(eq=False)
class Work(Generic[S]):
    """One sequence's share of a step: a chunk of its prompt, its last token, or more."""

    seq: S
    ids: Sequence[int]  # the sequence's, and then those of any draft tokens
    span: range  # the positions that run now
    num_logits: int  # how many of the last of them need logits; none in the middle of a prompt
    is_prefill: bool = False
    max_draft_tokens: int = 0  # the scheduler has allocated slots for this many
    draft_tokens: Sequence[DraftToken] = ()
    forks: list[S] = field(default_factory=list)  # they share its logits, and then its pages


@dataclass
class Batch(Generic[S]):
    """What the scheduler has decided for one step."""

    work: list[Work[S]] = field(default_factory=list)
    admitted: dict[S, int] = field(default_factory=dict)  # each with its number of cached tokens
    num_preempted: int = 0


@dataclass(frozen=True, kw_only=True)
class ModelInput:
    """One forward pass, with no pads. Each list has an entry for each row."""

    tokens: list[Sequence[int]]  # the ids that run now, which may be none
    spans: list[range]  # their positions
    rows: list[int]  # the row's number in the cache, which holds all that is before its span
    cache: Any  # a `PagedCache`, or None
    keep: int  # how many of the last positions need logits


@dataclass(frozen=True)
class ForwardContext:
    """What `current_pass` tells a hook. Each list has an entry for each row of the pass."""

    requests: list[int]
    rows: list[int]
    spans: list[range]  # the positions of the row's tokens, which fill its last columns
