"""Names for the prefixes of a prompt, for the prefix cache and the routing that aims at it."""

import hashlib
from array import array
from collections.abc import Sequence


def prefix_digests(token_ids: Sequence[int], salt: bytes, block_tokens: int) -> list[bytes]:
    """Entry n stands for the salt and the first n + 1 whole blocks.

    The hash is cryptographic, so that nobody can craft a prompt that takes another's cache.
    """
    return digests_after(hashlib.blake2b(salt).digest(), token_ids, block_tokens)


def digests_after(digest: bytes, token_ids: Sequence[int], block_tokens: int) -> list[bytes]:
    """For the whole blocks that follow the prefix that `digest` stands for."""
    tokens, digests = memoryview(array("I", token_ids)), []
    for end in range(block_tokens, len(tokens) + 1, block_tokens):
        digest = hashlib.blake2b(digest + tokens[end - block_tokens : end], digest_size=16).digest()
        digests.append(digest)
    return digests
