"""A stand-in for the tokenizer vocabulary that nanobot would otherwise download."""

from typing import Any

from tiktoken_ext import openai_public


def _build_stand_in_encoding() -> dict[str, Any]:
    """Single bytes and ASCII pairs: about twice the tokens that the real vocabulary gives."""
    pieces = [bytes([byte]) for byte in range(256)]
    pieces += [bytes([a, b]) for a in range(32, 127) for b in range(32, 127)]
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    return {
        "name": "cl100k_base",
        "pat_str": r"(?s).{1,32}",
        "mergeable_ranks": ranks,
        "special_tokens": {},
    }


def use_stand_in() -> None:
    openai_public.cl100k_base = openai_public.ENCODING_CONSTRUCTORS["cl100k_base"] = (
        _build_stand_in_encoding
    )
