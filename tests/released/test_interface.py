"""A program written against any release keeps working: no name in `interface.txt` may go."""

import pytest

from support import interface


@pytest.mark.parametrize(
    ("kind", "survey"),
    [("key", interface.config_keys), ("flag", interface.flags), ("import", interface.imports)],
)
def test_no_released_key_flag_or_import_is_gone(kind, survey):
    released = interface.released(kind)
    assert released and sorted(released - set(survey())) == []


def test_no_released_route_or_field_is_gone(cluster):
    released = interface.released("route", "field")
    assert released and sorted(released - set(interface.routes(cluster.http))) == []


def test_no_released_metric_is_gone(cluster):
    released = interface.released("metric")
    assert released and sorted(released - set(interface.metrics(cluster.http))) == []
