"""A batch or a template in a wrong form gets a message that names the file and the cause."""

import json

import pytest

from prefixserve.deploy.batch.plan import JobPlan
from prefixserve.router.frontend.templates.source_file import template_source


@pytest.mark.parametrize("indent", [None, 2])
def test_a_batch_that_is_one_array_is_named(tmp_path, indent):
    requests = [{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}]
    (file := tmp_path / "jobs.json").write_text(json.dumps(requests, indent=indent))
    with pytest.raises(ValueError, match=r"jobs\.json is one JSON array"):
        JobPlan(file)


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [("utf-16", "UTF-16"), ("utf-16-le", "UTF-16"), ("cp1252", "not UTF-8 at line 2")],
)
def test_a_template_in_another_encoding_is_named(tmp_path, encoding, cause):
    (file := tmp_path / "chat.jinja").write_text("{{ messages }}\né", encoding)
    with pytest.raises(ValueError, match=rf"chat\.jinja is {cause}"):
        template_source(str(file))


def test_an_empty_template_is_named(tmp_path):
    (file := tmp_path / "chat.jinja").touch()
    with pytest.raises(ValueError, match=r"chat\.jinja is empty"):
        template_source(str(file))
