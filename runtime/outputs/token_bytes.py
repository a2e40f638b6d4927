"""The bytes of a token that may be only part of a character."""

import re
from functools import lru_cache

from tokenizers import Tokenizer

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary spells a visible byte as itself, and numbers the others from 256.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_HIDDEN)}

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TokenNames:
    """What each token adds to a text, which may be only part of a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._anchor = plain_anchor(tokenizer)
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self.bytes_of = lru_cache(1 << 15)(self._bytes_of)

    def name(self, token: int, as_id: bool = False) -> str:
        if as_id:
            return f"token_id:{token}"
        try:
            return self.bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))

    def _bytes_of(self, token: int) -> bytes:
        text: str = self._tokenizer.decode([*self._anchor, token], skip_special_tokens=False)
        spelled = spelled_bytes(self._tokenizer, token) if INCOMPLETE in text else None
        return spelled or text[self._anchor_length :].encode()


def spelled_bytes(tokenizer: Tokenizer, token: int) -> bytes | None:
    """For a token that decodes with U+FFFD. None if that character is its own text."""
    piece = tokenizer.id_to_token(token) or ""
    if match := _FALLBACK_BYTE.fullmatch(piece):
        return bytes.fromhex(match[1])
    if all(character in BYTE_OF for character in piece):
        return bytes(BYTE_OF[character] for character in piece)
    return None


def plain_anchor(tokenizer: Tokenizer) -> list[int]:
    """Tokens to decode others behind, as some decoders drop the space of one that comes first."""
    return list(tokenizer.encode("a", add_special_tokens=False).ids)
