"""`check_model` passes right modules in several styles, and names each planted mistake.

A mistake is an edit to the source of a right module, as someone might have typed it.
"""

import pytest
import tiny
import torch
from torch import nn

from tutorial_code import attention_mask, check_model, fused_attention, generate
from tutorial_code.tools import model_check

SOURCE = """
def rotate(x, positions):
    angles = positions[:, None, :, None] * 100.0 ** -torch.linspace(0, 1, x.shape[-1] // 2)
    a, b = x.chunk(2, -1)
    cos, sin = angles.cos().to(x), angles.sin().to(x)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.norm, self.drop = layer, nn.LayerNorm(32), nn.Dropout(0.1)
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x, positions, mask, cache):
        B, T, C = x.shape
        q, k, v = self.qkv(self.norm(x)).view(B, T, 12, 8).transpose(1, 2).chunk(3, 1)
        q, k = rotate(q, positions), rotate(k, positions)
        if cache is not None:
            k, v = cache.update(self.layer, k, v, positions)
        y = F.scaled_dot_product_attention(q, k, v, mask)
        x = x + self.drop(self.out(y.transpose(1, 2).reshape(B, T, C)))
        return x + self.mlp(x)

class Model(nn.Module):
    vocab_size, context_length, bos_id, eos_ids = 50, 64, 0, [1]

    def __init__(self):
        super().__init__()
        self.embed, self.table = nn.Embedding(50, 32), nn.Embedding(64, 32)
        self.blocks = nn.ModuleList(Block(layer) for layer in range(3))
        self.head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 50))

    def forward(self, ids, positions, cache=None, keep=1):
        B, T = ids.shape
        held = 0 if cache is None else max(cache.lengths)
        x = self.embed(ids)
        mask = attention_mask(positions, cached=cache is not None)
        for block in self.blocks:
            x = block(x, positions, mask, cache)
        return self.head(x[:, -keep:])
"""
ROPE = "q, k = rotate(q, positions), rotate(k, positions)"
UPDATE = "k, v = cache.update(self.layer, k, v, positions)"
ATTEND = "y = F.scaled_dot_product_attention(q, k, v, mask)"
EMBED, MLP = "x = self.embed(ids)", "return x + self.mlp(x)"
MASK = "mask = attention_mask(positions, cached=cache is not None)"
SLOTS = "torch.arange(k.shape[2])"
BY_HAND = "y = (q @ k.mT / 8**0.5).masked_fill(~mask, -torch.inf).softmax(-1) @ v"
BARE_MASK = "mask = torch.arange(positions.max() + 1) <= positions[:, None, :, None]"
SHIFT = "x = x + F.pad(x, (0, 0, 1, -1))"


def attend(arguments):
    return {ATTEND: f"y = F.scaled_dot_product_attention(q, k, v, {arguments})"}


def learnt(positions):
    return {ROPE: "pass", EMBED: f"{EMBED} + self.table({positions})"}


def turned(positions):
    return {ROPE: f"q, k = rotate(q, {positions}), rotate(k, {positions})"}


def build(edits, spread=None):
    """`spread=0.02` starts the weights as GPT-2 does, and positions then barely show."""
    source = SOURCE
    for old, new in edits.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    names = {"torch": torch, "nn": nn, "F": nn.functional}
    names |= {"attention_mask": attention_mask, "fused_attention": fused_attention}
    exec(source, names)
    torch.manual_seed(0)
    model = names["Model"]()
    for name, weight in model.named_parameters() if spread else ():
        if weight.ndim == 2 or name.endswith("bias"):
            nn.init.normal_(weight, std=spread * (weight.ndim == 2))
    return model


RIGHT = {
    "RoPE": {},
    "learnt positions": learnt("positions.clamp(min=0)"),
    "no positions": {ROPE: "pass"},
    "attention by hand": {ATTEND: BY_HAND},
    "a window": {MASK: MASK[:-1] + ", window=5)"},
    "a mask of its own": {MASK: BARE_MASK},
    "is_causal only with no cache": attend("mask if cache else None, is_causal=not cache"),
    "RoPE after the cache": {
        ROPE: "pass",
        ATTEND: f"q, k = rotate(q, positions), rotate(k, {SLOTS}[None]); {ATTEND}",
    },
    "ALiBi": {ROPE: "pass"}
    | attend(f"(0.3 * ({SLOTS} - positions[:, None, :, None])).masked_fill(~mask, -torch.inf)"),
    "one key head": {
        ROPE: f"{ROPE}; k, v = k[:, :1], v[:, :1]",
        ATTEND: "y = fused_attention(q, k, v, mask, 0.3)",
    },
    "layers by name": {UPDATE: "k, v = cache.update(f'n{self.layer}', k, v, positions.clone())"},
    "a banned token": {
        "x[:, -keep:])": "x[:, -keep:]).index_fill(-1, torch.tensor(0), -torch.inf)"
    },
}
WRONG = {
    "no keep": ({"x[:, -keep:]": "x"}, "last `keep`"),
    "first columns": ({"x[:, -keep:]": "x[:, :keep]"}, "last `keep`"),
    "last column alone": ({"x[:, -keep:]": "x[:, -1]"}, "logits [B, keep, V]"),
    "too few embeddings": ({"Embedding(50": "Embedding(49"}, "vocab_size - 1"),
    "needs a cache": ({"if cache is not None:": "if True:"}, "with no cache"),
    "F.dropout": ({MLP: "return x + F.dropout(self.mlp(x), 0.1)"}, "random in eval"),
    "dropout_p": (attend("mask, dropout_p=0.1"), "random in eval"),
    "no mask": (attend("None"), "see later"),
    "mask added": (attend("mask.float()"), "see later"),
    "inverted mask": (attend("~mask"), "inverted"),
    "inverted by hand": ({ATTEND: BY_HAND.replace("~", "")}, "inverted"),
    "no transpose": ({"y.transpose(1, 2).reshape": "y.reshape"}, "mixes the columns"),
    "norm over columns": ({MLP: "return x + self.mlp(x - x.mean(1, True))"}, "mixes the columns"),
    "norm over rows": ({MLP: "return x + self.mlp(x + x.mean(0))"}, "across the batch"),
    "mask with no heads": (attend("mask[:, 0]"), "axis for the heads"),
    "a short table": (learnt("positions.clamp(min=0)") | {"g(64, 32)": "g(32, 32)"}, "shorter"),
    "ignores the cache": ({UPDATE: "pass"}, "never calls"),
    "one layer number": ({"Block(layer) for": "Block(0) for"}, "share a number"),
    "a running number": (
        {UPDATE: f"self.layer += 3; {UPDATE}"},
        "same number",
    ),
    "heads third": (
        {UPDATE: f"k, v = k.transpose(1, 2), v.transpose(1, 2); {UPDATE}"},
        "heads second",
    ),
    "k and v swapped": ({UPDATE: "v, k" + UPDATE[4:]}, "path with a cache"),
    "result unused": ({UPDATE: UPDATE[7:]} | attend("None, is_causal=True"), "update returns"),
    "result unused, with a mask": ({UPDATE: UPDATE[7:]}, "update returns"),
    "first layer only": (
        {"if cache is not None:": "if cache is not None and self.layer == 0:"}
        | attend("mask[..., -k.shape[2] :]"),
        "other than the cache",
    ),
    "token shift": ({EMBED: f"{EMBED}; {SHIFT}"}, "other than the cache"),
    "token shift in the MLP": ({MLP: f"{SHIFT}; {MLP}"}, "other than the cache"),
    "table from 0": (learnt("torch.arange(T)"), "positions for itself"),
    "table from a length": (learnt("held + torch.arange(T)"), "positions for itself"),
    "table of row 0": (learnt("positions[0].clamp(min=0)"), "positions for itself"),
    "table at -1": (learnt("positions"), "clamp"),
    "RoPE from 0": (turned("torch.arange(T)[None]"), "positions for itself"),
    "RoPE of row 0": (turned("positions[:1]"), "positions for itself"),
    "RoPE from a length that moves": (
        turned("(cache.lengths[0] if cache else 0) + torch.arange(T)[None]"),
        "grows at",
    ),
    "stores from 0": (
        {UPDATE: UPDATE.replace("positions", "torch.arange(T).expand(B, T)")},
        "positions for itself",
    ),
    "stores pads": (
        {UPDATE: UPDATE.replace("positions", "positions.clamp(min=0)")},
        "positions for itself",
    ),
    "turns old keys": ({ROPE: "pass", ATTEND: f"{ROPE}; {ATTEND}"}, "before cache.update"),
    "is_causal": (attend("None, is_causal=True"), "only the first key"),
    "a plain triangle": (attend("torch.ones(T, k.shape[2]).tril().bool()"), "only the first key"),
    "is_causal for a prompt": (attend("None, is_causal=T > 1"), "several tokens after"),
    "cached=False": ({MASK: "mask = attention_mask(positions, False)"}, "several tokens after"),
    "a moved triangle": (
        attend("torch.ones(T, k.shape[2]).tril(k.shape[2] - T).bool()"),
        "goes by column",
    ),
    "NaN for pads": ({MASK: BARE_MASK, ATTEND: BY_HAND}, "a pad sees no key"),
    "no mask for one token": (attend("mask if T > 1 else None"), "empty slots"),
    "a counter of its own": (
        {
            EMBED: "self.seen = (self.seen if held else 0) + (positions >= 0).sum(1, True); "
            f"{EMBED} + self.table((self.seen[:B] - T + torch.arange(T)).clamp(min=0))",
            ROPE: "pass",
        },
        "state of its own",
    ),
}


@pytest.mark.parametrize("spread", [None, 0.02, 0.5])
@pytest.mark.parametrize("style", RIGHT)
def test_a_right_module_passes(style, spread):
    model = build(RIGHT[style], spread)
    report = check_model(model)
    assert report and report.mistake is None and len(report.passed) == 12 and not report.notes
    prompts = [[5, 6, 7, 8], [9]]
    cached, plain = (generate(model, prompts, max_new_tokens=4, use_cache=c) for c in (True, False))
    tiny.assert_same(cached, plain)


@pytest.mark.parametrize("spread", [None, 0.02])
@pytest.mark.parametrize("slip", WRONG)
def test_a_planted_mistake_is_named(slip, spread):
    edits, words = WRONG[slip]
    report = check_model(build(edits, spread))
    assert not report
    assert words in report.mistake and report.mistake in repr(report)


@pytest.mark.parametrize("family", [*tiny.SCRATCH, *tiny.ADAPTED, *tiny.OTHERS])
def test_the_models_that_we_support_pass(tiny_model, family):
    report = check_model(tiny_model(family))
    assert report
    is_paged = family not in tiny.OTHERS or family == "llama-dynamic"  # up to its trained length
    assert ("not tried with a cache" not in repr(report)) == is_paged


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        *(WRONG[slip] for slip in ("too few embeddings", "a short table", "table at -1")),
        ({ROPE: "pass", EMBED: f"{EMBED} + self.table.weight[:32][positions]"}, "shorter"),
    ],
)
def test_a_look_up_past_a_tables_end_leaves_the_device_usable(edits, words):
    assert words in check_model(build(edits).to(tiny.DEVICE)).mistake
    assert check_model(build(RIGHT["learnt positions"]).to(tiny.DEVICE))


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, ids: nn.functional.embedding(ids, table),
        lambda table, ids: table[ids],
        lambda table, ids: table.T[None, ..., ids],
        lambda table, ids: table.index_select(0, ids),
        lambda table, ids: torch.index_select(table, dim=0, index=ids),
        lambda table, ids: table[:, 0].gather(0, ids),
        lambda table, ids: torch.gather(table[:, 0], 0, ids),
    ],
)
def test_a_look_up_is_checked_on_a_device_that_does_not_check_it(look_up):
    table = torch.empty(5, 9, device="meta")
    with model_check._LookUpsTriedOnCpu():
        assert look_up(table, torch.tensor([0, 4])).is_meta
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            look_up(table, torch.tensor([0, 5]))


@pytest.mark.extra
def test_real_models_pass(smol, gpt2):
    assert check_model(smol[0]) and check_model(gpt2[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_pass_with_a_note_and_a_large_mistake_still_shows(dtype):
    report = check_model(build({}).to(dtype))
    assert report and "float32" in report.notes[0]
    assert not check_model(build(learnt("torch.arange(T)")).to(dtype))


def test_a_pass_that_proves_little_says_so():
    model = build(WRONG["is_causal"][0])
    for block in model.blocks:
        nn.init.zeros_(block.out.weight)
    assert "start as zeros" in repr(check_model(model))


def test_the_model_and_the_random_state_are_left_as_they_were():
    model = build({})
    state = torch.get_rng_state()
    assert check_model(model)
    assert all(part.training for part in model.modules())
    assert torch.equal(state, torch.get_rng_state())


def test_an_error_is_shown_with_the_users_own_line():
    class Broken(tiny.Scripted):
        def forward(self, ids, positions, cache=None, keep=1):
            return self.script.view(7, 7)

    assert "at `return self.script.view(7, 7)`" in check_model(Broken([5])).failed


def test_an_error_in_the_library_is_shown_with_the_users_line_that_led_to_it():
    class StoresTwice(tiny.Scripted):
        def forward(self, ids, positions, cache=None, keep=1):
            super().forward(ids, positions, cache, keep)
            return super().forward(ids, positions, cache, keep)

    assert "at `cache.update(0, keys, keys, positions)`" in check_model(StoresTwice([5])).failed


def test_the_tolerance_and_the_shortest_context():
    faint = build(WRONG["RoPE from 0"][0], 0.02)
    assert 0 < check_model(faint).gap < 0.01 and check_model(faint, tolerance=0.5)
    with pytest.raises(ValueError, match="tolerance"):
        check_model(build({}), tolerance=-1)
    assert check_model(build({"50, 64, 0": "50, 8, 0"}))
    with pytest.raises(ValueError, match="at least 8"):
        check_model(build({"50, 64, 0": "50, 7, 0"}))
