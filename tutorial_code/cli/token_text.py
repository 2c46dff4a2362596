"""What one token adds to a text, for --top-logprobs."""

import re
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..stopping import BROKEN
from ..text.tokenising import Tokenizer, added_text

_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}  # byte-level BPE's letters
_ONE_BYTE = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's name for a byte


def describe_token(tokenizer: Tokenizer, token_id: int) -> dict[str, Any]:
    """Its id and text, and its bytes if they are not whole characters."""
    text = added_text(tokenizer)([token_id])
    if BROKEN not in text:
        return {"id": token_id, "token": text}
    name = tokenizer.convert_ids_to_tokens(token_id)
    if byte := _ONE_BYTE.fullmatch(name):
        data = bytes.fromhex(byte[1])
    elif set(name) <= _BYTE_OF.keys():
        data = bytes(map(_BYTE_OF.__getitem__, name))
    else:
        data = text.encode()  # the token really is that mark
    return {"id": token_id, "token": data.decode(errors="replace"), "bytes": list(data)}
