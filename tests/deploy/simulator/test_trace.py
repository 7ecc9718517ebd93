import gzip
import json

import pytest

from prefixserve.deploy.simulator.trace import TraceError, read_trace
from support.traces import write_trace

GOOD = {"timestamp": 2000, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]}
EARLIER = {"timestamp": 500, "input_length": 1024, "output_length": 0, "hash_ids": [0, 7]}


def test_requests_are_sorted_and_only_full_blocks_after_equal_prefixes_are_shared(tmp_path):
    moved = GOOD | {"hash_ids": [9, 1, 2]}
    early, late, other = read_trace(write_trace(tmp_path / "t", [GOOD, EARLIER, moved])).arrivals
    assert (early[:3], late[:3]) == ((0, 1024, 1), (1.5, 1100, 5))
    assert early.hashes[0] == late.hashes[0]
    assert len({*early.hashes, *late.hashes, *other.hashes}) == 5


def test_the_block_size_comes_from_the_trace(tmp_path):
    lines = [GOOD | {"input_length": 40}, GOOD | {"input_length": 48}]
    assert read_trace(write_trace(tmp_path / "t", lines)).block_size == 16


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("{", '{"user": "x", ').replace("1100", '"1100"').encode(),
    ],
)
def test_other_ways_to_save_a_trace_read_the_same(tmp_path, encode):
    plain = write_trace(tmp_path / "plain", [GOOD, EARLIER])
    (tmp_path / "other").write_bytes(encode(plain.read_text()))
    assert read_trace(tmp_path / "other") == read_trace(plain)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"timestamp": 3', "is not a JSON object .*EOF .* column 15"),
        ("[1, 2]", "is not a JSON object"),
        ('{"timestamp": 3}', "input_length is missing"),
        (json.dumps(GOOD | {"timestamp": float("nan")}), "timestamp has nan"),
        (json.dumps(GOOD | {"input_length": 0}), "input_length has 0, but .* equal to 1"),
        (json.dumps(GOOD | {"output_length": 2.5}), "output_length has 2.5"),
        (json.dumps(GOOD | {"output_length": True}), "output_length has True"),
        (json.dumps(GOOD | {"hash_ids": [0, None, 2]}), "hash_ids has None"),
        (json.dumps(GOOD | {"hash_ids": [0]}), "hash_ids has 1 ids, but .* 3 blocks of 512"),
    ],
)
def test_a_malformed_line_is_named_by_its_number(tmp_path, line, message):
    path = tmp_path / "t"
    path.write_text(f"{json.dumps(GOOD)}\n\n{line}\n{json.dumps(EARLIER)}\n")
    with pytest.raises(TraceError, match=f"^Line 3: .*{message}"):
        read_trace(path)
