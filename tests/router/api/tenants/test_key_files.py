"""Both formats of key file, and reloading them."""

import logging
from hashlib import sha256

import pytest

from prefixserve.configs.access import API_KEYS_VARIABLE, AccessSettings
from prefixserve.configs.keys import ConfigError
from prefixserve.router.api.tenants import keyring
from prefixserve.router.api.tenants.keyring import Keyring


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(keyring, "_watch", lambda reference: None)
    return tmp_path / "keys"


def member(ring, key):
    return ring.keys.members.get(sha256(key.encode()).digest())


def save(ring, file, text):
    file.write_text(text)
    ring.refresh()
    ring.refresh()


def test_a_doubtful_line_stays_one_key_and_is_warned_of_without_being_shown(file, caplog):
    lines = ["key-a  # ann", "key-b,key-c", "key-d", '"key-e"', "key-f key-g", "key#h"]
    file.write_text("\n".join(["# staff", *lines]))
    ring = Keyring(AccessSettings(api_keys_file=str(file)))
    assert [member(ring, key).salt for key in lines] == [sha256(k.encode()).digest() for k in lines]
    assert len(ring.keys.members) == len(lines)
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
        (each.tenant.weight, each.terms.requests_per_minute, each.terms.tokens_per_minute)
        for each in (named, lone, plain)
    ]
    assert terms == [(0.5, 60, 100_000), (2, None, None), (2, 60, None)]
    assert lone.salt == sha256(b"lone").digest()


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
        ("version: 2\ntenants: [{keys: s3cret}]", "version"),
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


def test_a_bad_or_half_written_file_keeps_the_old_keys(file, caplog):
    file.write_text("one\ntwo\n")
    ring = Keyring(AccessSettings(api_keys_file=str(file)))
    file.write_text("t")
    ring.refresh()
    assert member(ring, "one") and not member(ring, "t")
    save(ring, file, "")
    ring.refresh()
    errors = [each.message for each in caplog.records if each.levelno == logging.ERROR]
    assert ring.stale and member(ring, "one") and len(errors) == 1 and "holds no key" in errors[0]
    save(ring, file, "two\nthree\n")
    assert not ring.stale and not member(ring, "one") and member(ring, "three")
