import os
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixserve.workers.common.protocol.hashing import CacheIdentity
from prefixserve.workers.common.protocol.requests import Adapter, Media, Request, Stops

IDENTITY = CacheIdentity("model@commit", "torch.bfloat16", 16)
PLAIN = Request("id", list(range(100)), Stops(1))
FULL = replace(
    PLAIN, salt="sél", adapter=Adapter("name", b"weights", "path"), media=(Media(b"cat", 20, 30),)
)


def hashes(request=PLAIN, identity=IDENTITY, **changes):
    return identity.prompt_hashes(replace(request, **changes))


def shared_blocks(first, second):
    """Two prompts share a run of leading blocks, and no block after it."""
    count = sum(a == b for a, b in zip(first, second, strict=False))
    assert set(first[count:]).isdisjoint(second)
    return count


@pytest.mark.parametrize(
    "other",
    [
        hashes(FULL, salt="another"),
        hashes(FULL, salt=""),
        hashes(FULL, adapter=None),
        hashes(FULL, adapter=replace(FULL.adapter, digest=b"retrained")),
        hashes(FULL, replace(IDENTITY, model="model@another")),
        hashes(FULL, replace(IDENTITY, dtype="torch.float32")),
        hashes(FULL, replace(IDENTITY, block_size=32)),
    ],
    ids=["salt", "no salt", "no adapter", "reloaded adapter", "model", "dtype", "block size"],
)
def test_what_shapes_all_the_kv_changes_every_hash(other):
    assert shared_blocks(hashes(FULL), other) == 0


def test_an_adapter_is_known_by_its_content_alone():
    assert hashes(FULL, adapter=Adapter("copy", b"weights", "elsewhere")) == hashes(FULL)


def test_a_salt_cannot_pass_for_an_adapter():
    forms = [(b"ab", ""), (b"a", "b"), (None, "ab"), (b"aS\x01\0\0\0b", "")]
    firsts = {hashes(adapter=d and Adapter("", d, ""), salt=salt)[0] for d, salt in forms}
    assert len(firsts) == len(forms)


@pytest.mark.parametrize(
    "media",
    [(Media(b"dog", 20, 30),), (Media(b"cat", 21, 30),), (Media(b"cat", 20, 31),), ()],
    ids=["another of the same size", "another offset", "another length", "none"],
)
def test_an_image_changes_the_hashes_from_its_first_block_on(media):
    assert shared_blocks(hashes(FULL), hashes(FULL, media=media)) == 1


def test_forty_items_in_one_block_differing_only_in_the_last_hash_differently():
    items = [Media(bytes([number]), number, 1) for number in range(40)]
    identity = replace(IDENTITY, block_size=64)
    first = hashes(identity=identity, media=tuple(items))
    second = hashes(identity=identity, media=(*items[:-1], Media(b"other", 39, 1)))
    assert len(first) == 1 and first != second


def test_a_second_image_leaves_the_blocks_of_the_first_reusable():
    both = hashes(FULL, media=(*FULL.media, Media(b"dog", 64, 20)))
    assert shared_blocks(hashes(FULL), both) == 4


def test_hashes_agree_across_processes():
    program = (
        "from prefixserve.workers.common.protocol.hashing import CacheIdentity\n"
        "from prefixserve.workers.common.protocol.requests import *\n"
        f"print({IDENTITY!a}.prompt_hashes({FULL!a}))"
    )
    for seed in ("1", "2"):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        printed = subprocess.check_output([sys.executable, "-c", program], env=environment)
        assert printed.decode().strip() == repr(hashes(FULL))


MEDIA = st.builds(Media, st.binary(max_size=2), st.integers(0, 99), st.integers(1, 40))


@given(st.lists(MEDIA, max_size=5), st.lists(st.integers(0, 100), max_size=8))
def test_incremental_hashing_equals_hashing_at_once(media, cuts):
    request = replace(FULL, media=tuple(sorted(media, key=lambda each: each.offset)))
    hasher, growing = IDENTITY.hasher(request), []
    for cut in (*sorted(cuts), 100):
        assert hasher.extend(growing, request.prompt[:cut]) == hashes(request)[: cut // 16]


@pytest.mark.parametrize("base", [PLAIN, replace(FULL, media=(Media(b"cat", 4090, 30),))])
def test_a_long_prompt_hashes_as_it_would_block_by_block_however_often_it_comes(base):
    request, one_by_one = replace(base, prompt=list(range(9000))), []
    for end in range(16, 9000, 16):
        IDENTITY.hasher(request).extend(one_by_one, request.prompt[:end])
    assert hashes(request) == hashes(request) == one_by_one
    assert set(hashes(request, salt="another")).isdisjoint(one_by_one)
