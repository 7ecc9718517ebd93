"""Both formats of key file, and reloading them."""

import hmac
import logging
from hashlib import sha256

import pytest

from prefixserve.configs.access import API_KEYS_VARIABLE, AccessSettings
from prefixserve.configs.keys import ConfigError
from prefixserve.router.api.tenants import keyring
from prefixserve.router.api.tenants.keyring import Keyring
from prefixserve.router.api.tenants.secret import SECRET_VARIABLE, load_secret
from support.api_server import ApiServer


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(keyring, "_watch", lambda reference: None)
    return tmp_path / "keys"


def member(ring, key):
    return ring.keys.owners.get(sha256(key.encode()).digest())


def save(ring, file, text):
    file.write_text(text)
    ring.refresh()
    ring.refresh()


def test_a_doubtful_line_stays_one_key_and_is_warned_of_without_being_shown(file, caplog):
    lines = ["key-a  # ann", "key-b,key-c", "key-d", '"key-e"', "key-f key-g", "key#h"]
    file.write_text("\n".join(["# staff", *lines]))
    ring = Keyring(AccessSettings(api_keys_file=str(file)))
    assert len({member(ring, key).salt for key in lines}) == len(lines)
    assert len(ring.keys.owners) == len(lines)
    places = [message.split(": ")[0] for message in caplog.messages]
    assert places == [f"{file}, line {at}" for at in (2, 3, 5, 6)]
    assert "key-" not in "".join(caplog.messages).replace(str(file), "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tenants_get_the_defaults_unless_they_say_otherwise(file, monkeypatch, encoding):
    monkeypatch.setenv(API_KEYS_VARIABLE, "plain,0123")
    text = """
defaults: {requests_per_minute: 60, weight: 2}
tenants:
  - {name: 007, keys: [0123, 1e5, no], weight: 0.5, tokens_per_minute: 100_000}
  - {keys: lone, requests_per_minute: null}
"""
    file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    ring = Keyring(AccessSettings(tenants_file=str(file)))
    named, lone, plain = (member(ring, key) for key in ("0123", "lone", "plain"))
    assert named is member(ring, "1e5") is member(ring, "no") and named.tenant.id == "007"
    terms = [
        (each.tenant.weight, each.limits.requests_per_minute, each.limits.tokens_per_minute)
        for each in (named, lone, plain)
    ]
    assert terms == [(0.5, 60, 100_000), (2, None, None), (2, 60, None)]
    assert len({named.salt, lone.salt, plain.salt}) == 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tenants: [{keys: [s3cret, two]}]", "tenant 1: a tenant with several keys needs a name"),
        ("tenants: [{keys: s3cret}, {keys: s3cret}]", "tenants 1 and 2 have a key in common"),
        ("tenants: [{name: a, keys: s3cret}, {name: a, keys: b}]", "have the same name"),
        ("tenants: [{name: s3cret, keys: s3cret}]", "has a key for its name"),
        ("tenants:\n- keys: s3cret,two", r"write several as \[one, two\]"),
        ("tenants: [{keys: a, wieght: 2}]", "tenant 1: a field is unknown; did you mean weight"),
        ("tenants: [{keys: a, s3cret: ann}]", "a field is unknown"),
        ("tenants: [{keys: a, weight: s3cret}]", "tenant 1, weight: it should be a valid number"),
        ("tenants: [{keys: a, requests_per_minute: 0}]", "greater than or equal to 1"),
        ("tenants: [{name: ann}]", "tenant 1, keys: it is required"),
        ("tenants: [s3cret]", "tenant 1: it should be fields"),
        ("tenants: [{keys: *s3cret}]", "line 1: found undefined alias"),
        ("tenants: [{keys: a, keys: s3cret}]", "'keys' is repeated"),
        ("version: 3\ntenants: [{keys: s3cret}]", "version"),
        ("tenants:", "lists no tenant"),
        ("s3cret\ntwo", "one YAML document"),
    ],
)
def test_a_bad_file_of_tenants_says_why_and_shows_no_key(file, text, cause):
    file.write_text(text)
    with pytest.raises(ConfigError, match=cause) as raised:
        AccessSettings(tenants_file=str(file)).read()
    assert "s3cret" not in str(raised.value).replace(str(file), "")


def test_a_file_of_tenants_is_not_taken_for_one_of_keys(file):
    file.write_text("tenants:\n  - keys: one\n")
    with pytest.raises(ConfigError, match="name it in tenants_file"):
        AccessSettings(api_keys_file=str(file)).read()


def test_half_a_write_changes_nothing_and_a_bad_file_is_reported_once(file, caplog):
    file.write_text("one\ntwo\n")
    ring = Keyring(AccessSettings(api_keys_file=str(file)))
    file.write_text("t")
    ring.refresh()
    assert member(ring, "one") and not member(ring, "t")
    save(ring, file, "")
    ring.refresh()
    errors = [each.message for each in caplog.records if each.levelno == logging.ERROR]
    assert ring.stale and len(errors) == 1 and "holds no key" in errors[0]
    save(ring, file, "two\nthree\n")
    assert not ring.stale and not member(ring, "one") and member(ring, "three")


@pytest.mark.parametrize(
    ("setting", "text", "route"),
    [
        ("api_keys_file", "old\n", "/v1/models"),
        ("tenants_file", "tenants: [{keys: old}]", "/v1/models"),
        ("admin_key_file", "old\n", "/workers"),
    ],
)
def test_a_key_that_has_left_its_file_is_refused_and_nothing_falls_open(file, setting, text, route):
    def statuses():
        return [server.http.get(route, headers=h).status_code for h in ({"x-api-key": "old"}, {})]

    file.write_text(text)
    with ApiServer(access={setting: str(file)}) as server:
        ring = server.tenants.keyring
        for content in (None, b"", b"# old\n", b"\xff\xfe\xfd", b"tenants:\n", b"[" * 10_000):
            save(ring, file, text)
            assert statuses() == [200, 401]
            file.unlink()
            if content is not None:
                file.write_bytes(content)
            ring.refresh()
            ring.refresh()
            assert statuses() == [401, 401], content


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_typo_among_the_tenants_keeps_only_the_keys_that_are_still_there(file, encoding):
    file.write_text(
        "tenants: [{name: ann, keys: [kept, quoted, gone, commented, short], weight: 3}]"
    )
    ring = Keyring(AccessSettings(tenants_file=str(file)))
    text = "tenants: [{name: ann, keys: [kept,'quoted', new, shorter], wieght: 1}]  # commented"
    file.write_text(text, encoding)
    ring.refresh()
    ring.refresh()
    keys = ("kept", "quoted", "gone", "commented", "short", "shorter", "new")
    assert [key for key in keys if member(ring, key)] == ["kept", "quoted"]
    assert ring.stale and member(ring, "kept").tenant.weight == 3


def test_a_bad_file_does_not_hold_up_the_others(file):
    (admins := file.with_name("admins")).write_text("boss")
    file.write_text("one")
    ring = Keyring(AccessSettings(api_keys_file=str(file), admin_key_file=str(admins)))
    admins.unlink()
    save(ring, file, "two")
    assert [key for key in ("boss", "one", "two") if member(ring, key)] == ["two"]


def test_a_file_that_never_stops_changing_still_loses_its_removed_keys(file):
    file.write_text("one\ntwo")
    ring = Keyring(AccessSettings(api_keys_file=str(file)))
    for number in range(10):
        file.write_text(f"# version {number}\ntwo")
        ring.refresh()
    assert member(ring, "two") and not member(ring, "one")


def test_a_key_alone_does_not_give_its_tenants_id_or_salt(monkeypatch):
    monkeypatch.setenv(API_KEYS_VARIABLE, "weak")
    first, second = (member(Keyring(AccessSettings()), "weak") for _ in range(2))
    assert first.tenant.id != second.tenant.id and first.salt != second.salt
    first, second = (member(Keyring(AccessSettings(), b"shared"), "weak") for _ in range(2))
    assert first == second
    assert first.tenant.id == hmac.new(b"shared", b"weak", "sha256").hexdigest()[:12]


def test_the_secret_is_private_outlasts_a_restart_and_is_the_same_on_every_node(
    tmp_path, monkeypatch, caplog
):
    def start(node, agree=lambda proposal: proposal):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / node))
        return load_secret(agree)

    secret = start("head")
    assert start("head") == start("other", lambda _: secret) == start("other") != start("unrelated")
    assert (tmp_path / "head/prefixserve/tenant-secret").stat().st_mode & 0o077 == 0
    (tmp_path / "unwritable").touch()
    assert start("unwritable") and SECRET_VARIABLE in caplog.text
    monkeypatch.setenv(SECRET_VARIABLE, "given")
    assert start("head") == b"given"
