"""Keys, tenants, and the limits on what the server will read."""

import json

import pytest

from prefixserve.configs.access import ADMIN_KEY_VARIABLE, API_KEYS_VARIABLE, AccessSettings
from support.api_server import ApiServer, generating_model
from support.replies import CHAT, COMPLETIONS, HELLO, post, refusal, whole


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture
def model(tiny_model, script):
    return generating_model(tiny_model, script)


def test_keys_from_the_environment_and_a_file_guard_all_but_the_probes(
    model, monkeypatch, tmp_path
):
    monkeypatch.setenv(API_KEYS_VARIABLE, "one, two")
    monkeypatch.setenv(ADMIN_KEY_VARIABLE, "boss")
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfthree\r\n# a comment\r\n\r\n")
    with ApiServer(model, access={"api_keys_file": str(tmp_path / "keys")}) as server:
        get = server.http.get
        for key in ("one", "two", "three", "boss"):
            assert get("/v1/models", headers=bearer(key)).status_code == 200
        for key in ("on", "one,", "# a comment"):
            assert refusal(get("/v1/models", headers=bearer(key)), 401).code == "invalid_api_key"
        refusal(get("/workers", headers=bearer("one")), 403)
        assert get("/workers", headers=bearer("boss")).json()["workers"][0]["id"] == "local"
        paths = get("/openapi.json").json()["paths"]
        unguarded = {
            path
            for path, methods in paths.items()
            for method in methods
            if server.http.request(method, path).status_code != 401
        }
    assert unguarded == {"/health", "/ready", "/version", "/metrics"}


def test_admin_routes_are_shut_when_there_are_only_api_keys(model, monkeypatch):
    monkeypatch.setenv(API_KEYS_VARIABLE, "one")
    with ApiServer(model) as server:
        error = refusal(server.http.get("/workers", headers=bearer("one")), 403)
    assert ADMIN_KEY_VARIABLE in error.message


def test_a_key_file_that_is_missing_or_empty_is_an_error(tmp_path):
    settings = AccessSettings(api_keys_file=str(tmp_path / "keys"))
    with pytest.raises(ValueError, match=r"api_keys_file .* cannot be read"):
        settings.api_keys()
    (tmp_path / "keys").write_text("\n")
    with pytest.raises(ValueError, match="holds no key"):
        settings.api_keys()


@pytest.mark.parametrize(("share_cache", "distinct"), [(False, 4), (True, 2)])
def test_the_salt_covers_the_key_and_cache_salt(model, script, monkeypatch, share_cache, distinct):
    monkeypatch.setenv(API_KEYS_VARIABLE, "a,ab")
    with ApiServer(model, access={"share_cache": share_cache}) as server:
        for key, salt in [("a", None), ("a", "b"), ("ab", None), ("ab", "b")] * 2:
            body = {"prompt": "x", "cache_salt": salt}
            server.http.post(COMPLETIONS, json=body, headers=bearer(key))
    salts = [request.salt for request in script.requests]
    assert salts[:4] == salts[4:] and len(set(salts)) == distinct


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": "a"',
        b'{"prompt": "\xff"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "top_p": 1e999}',
        b'{"prompt": "a", "seed": 1' + b"0" * 40 + b"}",
        b'{"prompt": "a", "metadata": ' + b"[" * 64 + b"]" * 64 + b"}",
        b"[" * 100_000,
    ],
    ids=lambda body: repr(body[:40]),
)
def test_a_body_that_is_not_sound_json_gets_a_400(api, body):
    refusal(api.http.post(COMPLETIONS, content=body))


def test_a_body_may_have_a_bom_and_nest_up_to_the_limit(api):
    body = b'\xef\xbb\xbf{"prompt": "a", "metadata": ' + b"[" * 63 + b"]" * 63 + b"}"
    assert api.http.post(COMPLETIONS, content=body).status_code == 200


def test_each_limit_is_inclusive_and_named(model):
    limits = dict.fromkeys(["messages", "tools", "stops", "stop_length", "inputs"], 2)
    limits |= {"choices": 4, "schema_properties": 2}

    def schema(count):
        properties = {f"p{at}": {} for at in range(count)}
        return {"type": "json_schema", "json_schema": {"schema": {"properties": properties}}}

    def tools(count):
        return [{"type": "function", "function": {"name": f"f{at}"}} for at in range(count)]

    cases = [
        (CHAT, "messages", lambda count: {"messages": HELLO * count}),
        (CHAT, "tools", lambda count: {"tools": tools(count)}),
        (CHAT, "stop", lambda count: {"stop": ["a"] * count}),
        (CHAT, "stop[0]", lambda count: {"stop": "a" * count}),
        (CHAT, "stop_token_ids", lambda count: {"stop_token_ids": [1] * count}),
        (CHAT, "stop_token_sequences[0]", lambda count: {"stop_token_sequences": [[1] * count]}),
        (CHAT, "response_format", lambda count: {"response_format": schema(count)}),
        (COMPLETIONS, "prompt", lambda count: {"prompt": ["a"] * count}),
        (COMPLETIONS, "n", lambda count: {"prompt": ["a", "b"], "n": count}),
    ]
    with ApiServer(model, limits=limits) as server:
        for route, param, body in cases:
            whole(server, route, **body(2))
            assert refusal(post(server, route, **body(3))).param == param


def test_a_large_body_gets_a_413_whether_or_not_it_declares_its_length(model):
    body = json.dumps({"prompt": "a", "user": "u" * 1000}).encode()
    with ApiServer(model, limits={"body_bytes": len(body), "json_values": 50}) as server:
        assert server.http.post(COMPLETIONS, content=body).status_code == 200
        for content in (body + b" ", iter([body, b" "])):
            error = refusal(server.http.post(COMPLETIONS, content=content), 413)
            assert str(len(body)) in error.message
        assert "50 JSON values" in refusal(post(server, COMPLETIONS, prompt=[1] * 60), 413).message


def test_a_body_of_very_many_objects_is_refused_before_it_is_validated(api):
    error = refusal(post(api, CHAT, messages=[{"role": "user"}] * 70_000), 413)
    assert "131072 objects" in error.message


def test_an_enormous_prompt_is_refused_without_being_tokenized(model, monkeypatch):
    tokenized, encode = [], model.tokenizer.encode

    def counted(text, **options):
        tokenized.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(model.tokenizer, "encode", counted)
    with ApiServer(model) as server:
        error = refusal(post(server, COMPLETIONS, prompt="word " * 2_000_000))
    assert "has over" in error.message and sum(tokenized) < 200_000


def test_an_error_does_not_repeat_a_large_value(api):
    for body in ({"top_p": "x" * 10**5}, {"x" * 10**5: 1}, {"prompt": [{}] * 10**5}):
        assert len(post(api, COMPLETIONS, **body).text) < 2000


def test_a_long_chain_of_references_does_not_overflow_the_stack(live):
    chain = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(5000)}
    schema = {"$ref": "#/$defs/0", "$defs": chain | {"5000": {"const": 7}}}
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    assert whole(live, COMPLETIONS, response_format=form)["choices"][0]["text"] == "7"


def test_every_reference_in_the_openapi_document_resolves(api):
    document = api.http.get("/openapi.json")
    names = {part.split('"')[0] for part in document.text.split('"#/components/schemas/')[1:]}
    assert (
        {"ChatMessage", "ChatCompletion"}
        <= names
        <= document.json()["components"]["schemas"].keys()
    )
