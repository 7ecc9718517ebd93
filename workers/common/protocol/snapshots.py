"""Where a recurrent model can resume, for routers and workers alike.

Such a model needs the state that it had at the end of a prefix, besides the prefix's KV. A
snapshot keeps that state, and lies at the end of a block.
"""

from .requests import Request


def snapshot_key(block_hash: bytes) -> bytes:
    """Names the state after a block. Cache events list these keys among the blocks' hashes."""
    return block_hash + b"s"


def block_of(key: bytes) -> bytes:
    return key[:-1]


def snapshot_depths(request: Request, block_size: int) -> set[int]:
    """How many blocks of a prompt its later turns will reuse, and how many a retry will.

    Without a chat template to say, the next turn is taken to differ in the last block or so.
    """
    last = len(request.prompt) - 1
    stable = request.stable_tokens or (last - block_size,)
    return {min(tokens, last) // block_size for tokens in (*stable, last) if tokens > 0} - {0}
