"""A tenant's list of models, and its usage by model."""

import pytest

from prefixserve.configs.keys import ConfigError
from prefixserve.configs.tenants import TenantsFile
from support.api_server import ApiServer, generating_model
from support.scripted import Scripted

TENANTS = """
version: 2
tenants:
  - {name: ann, keys: key-of-ann, models: [second]}
  - {name: bob, keys: key-of-bob}
  - {name: cy, keys: key-of-cy, models: []}
"""


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    file = tmp_path_factory.mktemp("tenants") / "tenants.yaml"
    file.write_text(TENANTS)
    models = [generating_model(tiny_model, Scripted(), name) for name in ("first", "second")]
    with ApiServer(*models, access={"tenants_file": str(file)}) as started:
        yield started


def call(server, tenant, route, body=None):
    headers = {"authorization": f"Bearer key-of-{tenant}"}
    return server.http.request("POST" if body else "GET", route, json=body, headers=headers)


def test_a_tenant_sees_only_its_models(server):
    for tenant, names in {"ann": ["second"], "bob": ["first", "second"], "cy": []}.items():
        assert [each["id"] for each in call(server, tenant, "/v1/models").json()["data"]] == names
    assert call(server, "ann", "/v1/models/first").status_code == 404
    assert call(server, "ann", "/models").status_code == 403


@pytest.mark.parametrize("route", ["/v1/completions", "/tokenize"])
def test_another_model_is_refused_like_one_that_does_not_exist(server, route):
    hidden, absent = (
        call(server, "ann", route, {"model": name, "prompt": "a"}) for name in ("first", "third")
    )
    assert hidden.status_code == 404
    assert hidden.text.replace("first", "third") == absent.text


def test_usage_is_counted_by_tenant_and_model(server):
    request = {"prompt": "Once upon a time", "max_tokens": 4}
    expected = {}
    for tenant, model in ("ann", "second"), ("bob", "first"):  # each one's default
        reply = call(server, tenant, "/v1/completions", request).json()
        assert reply["model"] == model
        expected[tenant, model] = reply["usage"]["prompt_tokens"]
    families = {family.name: family for family in server.tenants.collect()}
    samples = families["prefixserve_tenant_model_prompt_tokens"].samples
    assert {(s.labels["tenant"], s.labels["model"]): s.value for s in samples} == expected


def test_a_file_of_version_1_opens_and_an_emptied_list_grants_nothing(tmp_path):
    file = tmp_path / "tenants.yaml"
    file.write_text("version: 1\ntenants: [{keys: key-a}]")
    assert TenantsFile.read(str(file)).tenants[0].models is None
    file.write_text("tenants:\n  - keys: key-a\n    models:\n")
    with pytest.raises(ConfigError, match="tenant 1, models: it should be a list"):
        TenantsFile.read(str(file))
