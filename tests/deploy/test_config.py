import re

import pytest
from ray.serve.schema import ServeDeploySchema

from prefixserve.configs.keys import ConfigError, parse
from prefixserve.configs.settings import Settings
from prefixserve.deploy.cli.config import DEFAULT_CONFIG, application, load
from support import manual

TEXT = DEFAULT_CONFIG.read_text()


@pytest.fixture
def saved(tmp_path):
    def save(content):
        file = tmp_path / "config.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    return save


@pytest.mark.parametrize(
    "file", sorted(DEFAULT_CONFIG.parent.glob("*.yaml")), ids=lambda file: file.name
)
def test_the_configs_that_ship_are_valid_and_keep_to_loopback(file):
    config, settings = load(file)
    assert settings.models
    assert parse(ServeDeploySchema, config).http_options.host == "127.0.0.1"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        f"# café\n{TEXT}".encode("cp1252"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", " \t\n"),
        TEXT.replace("  ", "\xa0\xa0"),
        f"---\n{TEXT}\n---\n",
    ],
    ids=["bom", "utf16", "cp1252", "crlf", "cr", "trailing", "no-break", "markers"],
)
def test_ordinary_differences_in_saving_change_nothing(saved, content):
    assert load(saved(content)) == load()


def test_a_file_may_hold_only_the_settings(saved):
    config, settings = load(saved("models:\n- model: mine\n"))
    assert ([model.name for model in settings.models], settings.encoders) == (["mine"], ())
    assert config["http_options"] == {"host": "127.0.0.1", "port": 8000}


def test_overrides_reach_every_model_one_model_or_the_address(saved):
    file = saved("models: [{model: a, revision: old}, {model: b}]")
    overrides = ["workers=3", "models.1.speculation.drafter=none", "routers=2", "port=9"]
    config, settings = load(file, "c", [*overrides, "requests.defaults.stop=[x, z]"])
    first, second = settings.models
    assert (first.model, first.revision, first.workers, second.workers) == ("c", None, 3, 3)
    assert (first.speculation.drafter, second.speculation.drafter) == ("auto", "none")
    assert second.requests.defaults.stop == ["x", "z"]
    assert (settings.routers, config["http_options"]["port"]) == (2, 9)
    assert Settings(**application(config)["args"]) == settings


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("models: [{model: a, wrokers: 2}]", "'models.0.wrokers'; did you mean 'workers'"),
        ("models: [{model: a, KV-cache-gb: 2}]", "did you mean 'kv_cache_gb'"),
        ("models: [{model: a, drafter: none}]", "did you mean 'models.speculation.drafter'"),
        ("models: [{model: a, workers: 0}]", "models.0.workers is 0, but should be greater than 0"),
        ("models: [{model: a, device: gpu}]", "'gpu', but should be 'auto', 'cuda'"),
        ("models: [{workers: 1}]", "models.0.model is required"),
        ("models: {model: a}", "should be a list"),
        ("models: [{model: a}, {model: a}]", "'a' is served twice"),
        ("models: [{model: a, workers: 3, autoscaling: {max_workers: 2}}]", "below workers, 3"),
        ("routers: 1", "nothing to serve"),
        ("routers: 1\nrouters: 2", "line 2: the key 'routers' is repeated"),
        ("models:\n\t- model: a", "line 2: YAML takes spaces here, not tabs"),
        ("", "one YAML document"),
        (b"\x00\x01", "not YAML text"),
        ("applications: []", "import_path: prefixserve.deploy.app:build"),
        (TEXT.replace("port: 8", "prot: 8"), "'http_options.prot'; did you mean 'port'"),
    ],
)
def test_a_mistake_in_the_file_is_named_in_one_line(saved, content, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as raised:
        parse(ServeDeploySchema, load(saved(content))[0])
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("worker=1", "did you mean 'workers'"),
        ("drafter=none", "did you mean 'speculation.drafter'"),
        ("models.4.workers=1", "there is no '4'"),
        ("workers", "key=value"),
    ],
)
def test_a_mistake_in_an_override_is_named(override, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(overrides=[override])


def test_the_manual_lists_every_key_as_it_is():
    assert manual.PAGE.read_text() == manual.expected_page(), "run tests/support/manual.py"


def test_the_manuals_example_loads(saved):
    example = manual.PAGE.read_text().split("```yaml")[1].split("```")[0]
    assert [model.name for model in load(saved(example))[1].models] == ["chat", "quick"]
