from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from prefixserve.workers.embedding.packing import Segment, pack
from support.encoders import save_tiny_encoder

PAD, SEPARATOR = 1, 2


@st.composite
def packings(draw):
    max_length = draw(st.integers(1, 12))
    row = st.lists(st.integers(0, 9), min_size=1, max_size=max_length)
    inputs = draw(st.lists(row, min_size=1, max_size=12))
    separator = draw(st.sampled_from([None, SEPARATOR]))
    packed = pack(inputs, max_length, pad_token_id=PAD, separator_token_id=separator)
    return inputs, max_length, separator, packed


def test_a_later_input_goes_back_to_the_first_stream_with_room():
    packed = pack(
        [[5, 6, 7], [8, 9, 10, 11], [12, 13]],
        max_length=7,
        pad_token_id=PAD,
        separator_token_id=SEPARATOR,
        token_type_ids=[[0, 1, 1], [0, 0, 0, 1], [0, 1]],
    )
    assert packed.input_ids.tolist() == [[5, 6, 7, 2, 12, 13], [8, 9, 10, 11, 1, 1]]
    assert packed.attention_mask.tolist() == [[1, 1, 1, 0, 1, 1], [1, 1, 1, 1, 0, 0]]
    assert packed.position_ids.tolist() == [[0, 1, 2, 0, 0, 1], [0, 1, 2, 3, 0, 0]]
    assert packed.token_type_ids.tolist() == [[0, 1, 1, 0, 0, 1], [0, 0, 0, 1, 0, 0]]
    assert packed.segment_ids.tolist() == [[1, 1, 1, 0, 2, 2], [1, 1, 1, 1, 0, 0]]
    assert packed.segments == (Segment(0, 0, 0, 3), Segment(1, 1, 0, 4), Segment(2, 0, 4, 2))


@given(packings())
def test_unpacking_inverts_packing(packing):
    inputs, _, _, packed = packing
    assert [row.tolist() for row in packed.unpack(packed.input_ids)] == inputs
    positions = [row.tolist() for row in packed.unpack(packed.position_ids)]
    assert positions == [list(range(len(row))) for row in inputs]


@given(packings())
def test_streams_are_filled_first_fit_and_none_overflows(packing):
    inputs, max_length, separator, packed = packing
    gap = [] if separator is None else [separator]
    streams = []
    for row in inputs:
        roomy = [stream for stream in streams if len(stream + gap + row) <= max_length]
        if roomy:
            roomy[0] += gap + row
        else:
            streams.append(list(row))
    longest = max(map(len, streams))
    assert packed.input_ids.shape[1] <= max_length
    assert packed.input_ids.tolist() == [s + [PAD] * (longest - len(s)) for s in streams]


@given(packings())
def test_the_pair_mask_joins_only_tokens_of_one_segment_and_leaves_no_row_empty(packing):
    packed = packing[-1]
    streams, longest = packed.input_ids.shape
    expected = np.stack([np.eye(longest, dtype=bool)] * streams)
    for _, stream, offset, length in packed.segments:
        expected[stream, offset : offset + length, offset : offset + length] = True
    assert np.array_equal(packed.pair_mask(), expected)
    assert np.array_equal(packed.pair_mask(slice(1, 3)), expected[1:3])


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_unpacking_keeps_the_array_type(zeros):
    outputs = zeros((2, 3, 5))
    rows = pack([torch.tensor([1, 2]), np.array([3, 4, 5]), (6,)], 3).unpack(outputs)
    assert [type(row) for row in rows] == [type(outputs)] * 3
    assert [tuple(row.shape) for row in rows] == [(2, 5), (3, 5), (1, 5)]


def test_a_masked_encoder_gives_each_input_its_own_output_and_no_nan(tmp_path):
    model = transformers.AutoModel.from_pretrained(save_tiny_encoder(tmp_path))
    inputs = [list(range(5, 5 + length)) for length in (9, 4, 12, 1, 7)]
    packed = pack(inputs, 16, separator_token_id=3)
    hidden = model(
        input_ids=torch.from_numpy(packed.input_ids),
        position_ids=torch.from_numpy(packed.position_ids),
        attention_mask=torch.from_numpy(packed.pair_mask())[:, None],
    ).last_hidden_state
    assert hidden.isfinite().all()
    for ids, states in zip(inputs, packed.unpack(hidden), strict=True):
        torch.testing.assert_close(states, model(torch.tensor([ids])).last_hidden_state[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": []}, "inputs is empty"),
        ({"inputs": [[1], []]}, r"inputs\[1\] is empty"),
        ({"inputs": [1, 2]}, r"inputs\[0\] .* flat sequence of integers"),
        ({"inputs": ["text"]}, r"inputs\[0\] .* flat sequence of integers"),
        ({"inputs": [[1.5]]}, r"inputs\[0\] .* float64"),
        ({"inputs": [[1], [1] * 5]}, r"inputs\[1\] has 5 tokens, but max_length is 4"),
        ({"max_length": 0}, "max_length is 0"),
        ({"max_length": 4.0}, "max_length is 4.0"),
        ({"pad_token_id": None}, "pad_token_id is None"),
        ({"separator_token_id": -1}, "separator_token_id is -1"),
        ({"token_type_ids": [[0], [0]]}, "token_type_ids has 2 sequences, but inputs has 1"),
        ({"token_type_ids": [[0]]}, r"token_type_ids\[0\] has 1 entries, .* has 2 tokens"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        pack(**{"inputs": [[1, 2]], "max_length": 4} | arguments)


def test_outputs_of_the_wrong_shape_or_type_are_refused():
    packed = pack([[1, 2], [3]], 2)
    with pytest.raises(ValueError, match=r"shape \(2, 8\), but must begin with \(2, 2\)"):
        packed.unpack(np.zeros((2, 8)))
    with pytest.raises(TypeError, match="outputs is a list"):
        packed.unpack([[0, 0], [0, 0]])


def test_the_manuals_example_runs(capsys):
    page = (Path(__file__).parents[3] / "docs/embeddings.md").read_text()
    example = page.partition("## The packer")[2].split("```")[1].removeprefix("python")
    exec(example, scope := {})
    assert f"# {capsys.readouterr().out.strip()}, from {len(scope['packed'].input_ids)} " in example
