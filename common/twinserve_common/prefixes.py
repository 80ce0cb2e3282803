"""Names for the prefixes of a prompt, for the prefix cache and the routing that aims at it."""

import hashlib
from array import array
from collections.abc import Sequence


def prefix_digests(token_ids: Sequence[int], salt: bytes, block_tokens: int) -> list[bytes]:
    """Entry n stands for the salt and the first n + 1 whole blocks.

    The hash is cryptographic, so that nobody can craft a prompt that takes another's cache.
    """
    tokens = memoryview(array("I", token_ids))
    running = hashlib.blake2b(hashlib.blake2b(salt).digest(), digest_size=16)
    digests = []
    for end in range(block_tokens, len(tokens) + 1, block_tokens):
        running.update(tokens[end - block_tokens : end])
        digests.append(running.digest())
    return digests
