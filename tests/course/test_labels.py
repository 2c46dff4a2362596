import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from classroom.toolkit import labels, readable, text_width, token_label, token_labels


@pytest.fixture(scope="module")
def byte_level():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("<|im_end|> <b> $x$ é", "<|im_end|> <b> $x$ é"),
        ("a\n\tb", r"a\n\tb"),
        ("🦒", "[giraffe face]"),
        ("\U00030edd", "[U+30EDD]"),
        ("\x1b[2J", "[U+001B][2J"),
        ("a\u200db\xa0", "a[zero width joiner]b[no-break space]"),
    ],
)
def test_readable(text, shown):
    assert readable(text) == shown
    assert readable(shown) == shown


def test_cjk_is_itself_where_a_font_has_it_and_otherwise_its_code(monkeypatch):
    if not labels.cjk_fonts():
        pytest.skip("no font for Chinese is installed")
    assert readable("今天。🦒") == "今天。[giraffe face]"
    assert text_width("a今天") == 5
    monkeypatch.setattr(labels, "CJK_FONTS", ())
    assert readable("中") == "[U+4E2D]"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Hi there .\n<|im_end|>", ["Hi", "␣there", "␣.", r"\n", "<|im_end|>"]),
        (" 🦒", [r"␣\xf0\x9f", r"\xa6", r"\x92"]),
    ],
)
def test_byte_level_tokens(byte_level, text, shown):
    assert token_labels(byte_level, byte_level(text, return_tensors="pt").input_ids[0]) == shown


def test_an_id_that_the_tokenizer_lacks(byte_level):
    assert token_label(byte_level, -1) == "[id -1]"
    assert token_label(byte_level, 50_000) == "[id 50000]"


def test_sentencepiece_tokens_keep_their_space_and_their_bytes():
    inner = Tokenizer(models.BPE({"▁a": 0, "b": 1, "<0xF0>": 2}, [], byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner)
    assert token_labels(tokenizer, [0, 1, 2]) == ["␣a", "b", r"\xf0"]
