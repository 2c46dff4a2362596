"""However the pages are laid out and read, a model is handed the keys that its rows wrote."""

import itertools
import random

import pytest
import tiny
import torch
from tiny import Scripted

from tutorial_code import KVCache, generate, generate_continuous
from tutorial_code.engine.batch import Seq
from tutorial_code.engine.kv_cache import PagedCache
from tutorial_code.engine.pages import PageManager
from tutorial_code.engine.runner import ModelRunner, uncomputed


class Echo(Scripted):
    """Stores its ids as keys, in two layers, and notes what each row was handed back."""

    cache_bytes_per_token = 16

    def __init__(self):
        super().__init__([5], vocab_size=8)
        self.seen, self.memory = [], []

    def forward(self, ids, positions, cache=None, keep=1):
        for layer in range(2):
            k = ids[:, None, :, None].float() + layer
            keys, values = cache.update(layer, k, -k, positions)
            assert keys.shape == (len(ids), 1, positions.max() + 1, 1)
            assert torch.equal(values, -keys)
            ends = (positions.amax(1) + 1).tolist()
            self.seen += [(keys[b, 0, :end, 0] - layer).tolist() for b, end in enumerate(ends)]
        self.memory.append(keys.untyped_storage().data_ptr())
        return torch.zeros(len(ids), keep, self.vocab_size)


@pytest.mark.parametrize("seed", range(20))
def test_the_pages_behave_like_a_list_of_lists(seed):
    chance, numbers = random.Random(seed), itertools.count(1)
    runner = ModelRunner(model := Echo(), PageManager(chance.choice([1, 3, 16])))
    seqs = [Seq([])]
    for _ in range(80):
        seq = chance.choice(seqs)
        match chance.choice(["step", "step", "step", "prefill", "rewind", "fork", "new", "free"]):
            case "step" | "prefill" as kind:
                rows = chance.sample(seqs, chance.randint(max(len(seqs) - 1, 1), len(seqs)))
                for row in rows:
                    row.ids += itertools.islice(numbers, chance.choice([1, 1, 1, 2, 30]))
                model.seen = []
                runner.feed([uncomputed(row, is_prefill=kind == "prefill") for row in rows])
                assert sorted(model.seen) == sorted(row.ids for row in rows * 2)
            case "rewind":  # as after a rejected draft, which is never in a shared page
                own = [p for p in seq.page_table[-1:] if runner.pages.ref_counts[p] == 1]
                if own and len(seq.ids) % runner.pages.page_size > 1:
                    seq.ids.pop()
                    seq.num_computed_tokens -= 1
            case "fork":
                seqs.append(Seq(list(seq.ids)))
                runner.pages.fork(seq, seqs[-1])
            case "new":
                seqs.append(Seq([]))
            case "free" if len(seqs) > 1:
                seqs.remove(seq)
                runner.pages.free(seq)
        runner.pages.check_integrity(seqs)


def test_a_fork_that_is_copied_into_a_finished_rows_page_is_gathered_anew():
    runner, finished, parent = ModelRunner(model := Echo()), Seq([1, 2, 3]), Seq([4, 5, 6])
    runner.feed([uncomputed(finished), uncomputed(parent)])
    runner.pages.free(finished)
    runner.pages.fork(parent, child := Seq([4, 5, 6, 7]))
    parent.ids.append(8)
    runner.feed([uncomputed(child), uncomputed(parent)])
    assert model.seen[-2:] == [child.ids, parent.ids]


def test_one_row_reads_its_pages_where_they_lie():
    runner, seq = ModelRunner(model := Echo()), Seq(list(range(40)))
    runner.feed([uncomputed(seq)])
    assert model.memory == [runner.pool.layers[1][0].data_ptr()]


def count_gathered(monkeypatch, call):
    counts, select = [], torch.Tensor.index_select
    counting = lambda self, dim, index: counts.append(len(index)) or select(self, dim, index)  # noqa: E731
    monkeypatch.setattr(torch.Tensor, "index_select", counting)
    call()
    return sum(counts) // 2  # keys and values


PROMPTS = [tiny.random_ids(1000, seed) for seed in range(4)]


def test_a_step_gathers_only_what_has_changed(monkeypatch):
    run = lambda: generate(Scripted([5]), PROMPTS, max_new_tokens=[9, 60, 30, 60])  # noqa: E731
    assert count_gathered(monkeypatch, run) < 7 * 4000  # at every step, it would be 40 * 4000


@pytest.mark.parametrize("limit", ["cache_tokens", "the machine's memory"])
def test_no_copy_is_kept_without_room_for_it(monkeypatch, engines, limit):
    model, options = Scripted([5]), {"max_new_tokens": 3, "prefill_chunk": 4000}
    if limit == "cache_tokens":
        options["cache_tokens"] = 6000
    else:
        model.cache_bytes_per_token = 2**20
        monkeypatch.setattr("tutorial_code.memory.available_memory", lambda device: 2**33)
    generate_continuous(model, PROMPTS, **options)
    assert engines[0].runner._gathered == []


def test_a_request_that_holds_nan_spoils_no_shorter_one(tiny_model):
    model = tiny.hf_model()
    model.get_input_embeddings().weight.data[9] = torch.nan
    runner, seqs = ModelRunner(model), [Seq([9] * 12), Seq([5, 6, 7])]
    spoilt, sound = runner.feed([uncomputed(seq) for seq in seqs])
    assert spoilt.isnan().all() and sound.isfinite().all()


@pytest.fixture
def cache():
    runner, seqs = ModelRunner(Echo(), PageManager(2)), [Seq([1, 2, 3]), Seq([4])]
    runner.feed([uncomputed(seq) for seq in seqs])
    return PagedCache(runner.pool, seqs, [2, 1])


@pytest.mark.parametrize(
    ("positions", "message"),
    [([[3]], "hole"), ([[1, 3]], "hole"), ([[2], [2]], "shape"), ([[2, 3, 4]], "is full")],
)
def test_wrong_positions_are_refused(cache, positions, message):
    with pytest.raises(ValueError, match=message):
        cache.slots_for([0], torch.tensor(positions))
    assert cache.lengths == [2, 1]


@pytest.mark.parametrize("seed", range(8))
def test_a_dense_cache_behaves_like_a_list_of_lists(seed):
    chance, numbers = random.Random(seed), itertools.count(1)
    cache, expected = KVCache(3, 1), [[], [], []]
    for _ in range(40):
        rows = range(len(expected))
        picks = chance.choices(rows, k=chance.randint(1, 5))
        match chance.choice(["write", "write", "rewind", "select", "reorder", "drop"]):
            case "write":
                new = [next(numbers) if row in picks else -1 for row in rows]
                positions = [[len(expected[row]) if row in picks else -1] for row in rows]
                cache.grow(max(cache.lengths) + 1)
                k = torch.tensor(new).float().view(-1, 1, 1, 1)
                cache.update(0, k, -k, torch.tensor(positions))
                expected = [old + [n] * (n > 0) for old, n in zip(expected, new, strict=True)]
            case "rewind":
                expected = [old[: len(old) - chance.randint(0, 1)] for old in expected]
                cache.rewind([len(old) for old in expected])
            case "select":
                cache, expected = cache.select(picks), [expected[row] for row in picks]
            case "reorder":
                cache.reorder(picks)
                expected = [expected[row] for row in picks]
            case "drop":
                expected = [expected[row] for row in cache.drop(picks[:2][: len(rows) - 1])]
        assert cache.lengths == [len(old) for old in expected]
        for row, old in enumerate(expected):
            assert not old or cache.keys[0][row, 0, : len(old), 0].tolist() == old
