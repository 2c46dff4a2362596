from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from tutorial_code.stopping import StopStrings, TextDecoder

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def pieces(decode, ids, prompt=()):
    decoder = TextDecoder(decode, prompt)
    return [*map(decoder.add, ids), decoder.flush()]


def test_a_character_over_several_tokens(gpt2):
    tokenizer = gpt2[1]
    assert pieces(tokenizer.decode, tokenizer.encode("🦒")) == ["", "", "🦒", ""]


def test_a_character_that_the_prompt_began_or_the_text_never_finished(gpt2):
    decode, ids = gpt2[1].decode, gpt2[1].encode("a🦒")
    assert "".join(pieces(decode, ids[2:], prompt=ids[:2])) == "🦒"
    assert pieces(decode, ids[:3]) == ["a", "", "", "\ufffd"]
    assert "".join(pieces(decode, ids, prompt=gpt2[1].encode("x\ufffd"))) == "a🦒"


def test_no_space_is_lost_even_after_many_skipped_tokens(letters):
    a, b, end = letters.convert_tokens_to_ids(["▁a", "▁b", "</s>"])
    decode = partial(letters.decode, skip_special_tokens=True)
    assert "".join(pieces(decode, [b], prompt=[a])) == " b"
    assert "".join(pieces(decode, [end] * 40 + [b], prompt=[a] + [end] * 40)) == " b"


@quick
@given(st.data())
def test_any_tokens_join_to_the_whole_decoding(gpt2, data):
    tokenizer = gpt2[1]
    fragments = st.sampled_from(tokenizer.encode("🦒 日本語 é\ufffd the"))
    ids = data.draw(st.lists(fragments | st.integers(0, 255), min_size=20, max_size=90))
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    assert "".join(pieces(decode, ids)) == decode(ids)


def byte_fallback():
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256, "▁": 257}
    tokenizer = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


@quick
@given(st.text("a 🦒é日", min_size=10, max_size=40), st.integers(1, 9))
def test_byte_fallback_which_spoils_a_whole_run_of_bytes_if_one_is_missing(text, split):
    tokenizer = byte_fallback()
    parts = ("▁" + text[:split], text[split:])
    prompt, ids = (tokenizer.encode(part.replace(" ", "▁")).ids for part in parts)
    assert "".join(pieces(tokenizer.decode, ids, prompt)) == text[split:]


@pytest.mark.parametrize(
    ("prompt", "new", "expected"),
    [
        ("a漢漢".encode(), b"\xe6", "\ufffd"),
        (b"a", "漢漢".encode() + b"\xe6a", "漢漢\ufffda"),
        ("a漢漢".encode()[:-1], "漢".encode()[-1:], "漢"),
    ],
)
def test_a_broken_byte_does_not_spoil_the_characters_before_it(prompt, new, expected):
    prompt, new = ([256 if byte == ord("a") else byte for byte in part] for part in (prompt, new))
    assert "".join(pieces(byte_fallback().decode, new, prompt)) == expected


@pytest.mark.parametrize("ids", [[64, 65], [222], [50256]], ids=["text", "bad bytes", "special"])
def test_the_cost_of_a_token_does_not_grow(gpt2, ids):
    sizes = []

    def decode(window):
        sizes.append(len(window))
        return gpt2[1].decode(window, skip_special_tokens=True)

    text = "".join(pieces(decode, ids * 300, prompt=[64] * 500))
    assert max(sizes) <= 32
    assert text == decode(ids * 300)


@quick
@given(
    st.lists(st.text("abc", max_size=3), max_size=10),
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_stop_strings_against_a_search_of_the_whole_text(chunks, stops):
    watcher, shown, whole = StopStrings(stops), "", ""
    for chunk in chunks:
        whole += chunk
        shown += watcher.add(chunk)
        if starts := [whole.index(stop) for stop in stops if stop in whole]:
            assert shown == whole[: min(starts)]
            assert whole.startswith(shown + watcher.found)
            return
        assert watcher.found is None
        assert any(stop.startswith(whole[len(shown) :]) for stop in stops)  # no more than need be
    assert shown + watcher.add("", last=True) == whole


def test_a_stop_string_that_was_passed_over_ends_nothing_later():
    watcher = StopStrings(["a", "abc"])
    assert watcher.add("ab", may_stop=False) + watcher.add("x") == "abx"
    assert watcher.found is None
