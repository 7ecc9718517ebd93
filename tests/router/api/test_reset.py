import pytest

from support.api_server import ApiServer, generating_model
from support.replies import refusal
from support.scripted import Scripted

RESET = "/reset_prefix_cache"


@pytest.fixture(scope="module")
def lenient(tiny_model):
    with ApiServer(generating_model(tiny_model, Scripted()), ignore_unknown_fields=True) as server:
        yield server


@pytest.mark.parametrize(
    ("sent", "asked"),
    [
        ({}, (None, None)),
        ({"params": {"reset_external": "true"}}, (None, None)),
        ({"json": {"tenant": "ann", "model": "tiny"}}, ("tiny", "ann")),
    ],
)
def test_a_reset_covers_everything_unless_it_names_a_part(lenient, sent, asked):
    assert lenient.http.post(RESET, **sent).json() == {"success": True, "workers": ["local"]}
    assert lenient.operations.resets.pop() == asked


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        ({"json": {"tennant": "ann"}}, 400),
        ({"params": {"tenant": "ann"}}, 400),
        ({"json": {"tenant": 5}}, 400),
        ({"json": {"model": "nope"}}, 404),
    ],
)
def test_a_mistake_never_turns_into_a_reset_of_everything(lenient, sent, status):
    refusal(lenient.http.post(RESET, **sent), status)
    assert not lenient.operations.resets
