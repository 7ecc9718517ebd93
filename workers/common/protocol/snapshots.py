"""Where a recurrent model can resume, for routers and workers alike.

Such a model needs the state that it had at the end of a prefix, besides the prefix's KV. A
snapshot keeps that state, and lies at the end of a block.
"""

from .requests import Request


def snapshot_key(block_hash: bytes) -> bytes:
    """Return the key of the state after a block. Cache events list these among block hashes."""
    return block_hash + b"s"


def block_of(key: bytes) -> bytes:
    """Return the hash of the block that a snapshot's key belongs to."""
    return key[:-1]


def snapshot_depths(request: Request, block_size: int) -> set[int]:
    """Return after how many blocks of a prompt to keep snapshots, for later turns and a retry.

    If no chat template gave `stable_tokens`, the next turn is assumed to differ from this prompt in
    about its last block.
    """
    last = len(request.prompt) - 1
    stable = request.stable_tokens or (last - block_size,)
    lengths = [min(tokens, last) for tokens in (*stable, last)]
    return {tokens // block_size for tokens in lengths if tokens >= block_size}
