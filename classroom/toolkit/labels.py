"""Turn tokens and model output into text that can be seen and that the fonts can draw."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import Any, SupportsInt

from matplotlib import font_manager

from .style import CJK_FONTS, FONTS

_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}

# A byte-level vocabulary spells printable bytes as themselves, and the others as chr(256) onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def readable(text: str) -> str:
    r"""`text` on one line: a newline becomes `\n`, and a giraffe emoji `[giraffe face]`."""
    return "".join(map(_readable_character, text))


def token_label(tokenizer: Any, token_id: SupportsInt) -> str:
    r"""One token as readable text, with `␣` for a space and `\xf0` for a part of a character."""
    token_id = int(token_id)
    piece = tokenizer.convert_ids_to_tokens(token_id) if token_id >= 0 else None
    if piece is None:  # a model's vocabulary can be larger than its tokenizer's
        return f"[id {token_id}]"
    text = tokenizer.decode([token_id], clean_up_tokenization_spaces=False)
    if "\ufffd" in text:
        text = _bytes_of(piece).decode(errors="backslashreplace")
    elif piece.startswith("▁"):  # decoded alone, a SentencePiece token loses its space
        text = piece.replace("▁", " ")
    return readable(text).replace(" ", "␣")


def token_labels(tokenizer: Any, ids: Iterable[SupportsInt]) -> list[str]:
    """`token_label` for each of a list, or a 1-D tensor, of ids."""
    return [token_label(tokenizer, token_id) for token_id in ids]


def text_width(text: str) -> int:
    """How many letters wide `text` is. A Chinese, Japanese or Korean character takes two."""
    return len(text) + sum(map(_is_cjk, text))


def cjk_fonts() -> list[str]:
    """Those of `CJK_FONTS` that this machine has."""
    installed = font_manager.fontManager.get_font_names()
    return [name for name in CJK_FONTS if name in installed]


def _is_cjk(character: str) -> bool:
    wide = unicodedata.east_asian_width(character) in "WF"
    return wide and unicodedata.category(character)[0] in "LNP"  # emoji are wide too


def _bytes_of(piece: str) -> bytes:
    if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(fallback[1])
    if all(character in _BYTE_OF for character in piece):
        return bytes(_BYTE_OF[character] for character in piece)
    return piece.encode()


def _readable_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character.isprintable() and _drawable(character):
        return character
    code = f"{ord(character):04X}"
    name = unicodedata.name(character, code)
    return f"[U+{code}]" if code in name else f"[{name.lower()}]"


def _drawable(character: str) -> bool:
    if _is_cjk(character):
        return any(ord(character) in _characters_of(font) for font in cjk_fonts())
    return all(ord(character) in _characters_of(font) for font in FONTS)


@cache
def _characters_of(font: str) -> set[int]:
    return set(font_manager.get_font(font_manager.findfont(font)).get_charmap())
