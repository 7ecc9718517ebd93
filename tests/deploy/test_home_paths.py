import shutil
from pathlib import Path

import pytest

from prefixserve.deploy.cli.config import load
from prefixserve.deploy.cli.startup import preflight
from prefixserve.deploy.placement import Hardware, place
from prefixserve.deploy.revisions import pin
from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from support.adapters import save_adapter
from support.encoders import save_tiny_encoder

CONFIG = """
http_options: {ssl_keyfile: ~/key.pem, ssl_certfile: ~/cert.pem}
applications:
- import_path: prefixserve.deploy.app:build
  args:
    api: {access: {api_keys_file: ~/keys, admin_key_file: ~/keys}}
    encoders: [{model: ~/encoder}]
    models:
    - model: ~/model
      kv_cache_gb: 0.01
      speculation: {drafter: model, draft_model: ~/model}
      lora: {adapters: {mine: ~/adapters/mine}, folder: ~/adapters}
      requests: {chat_template: ~/template.jinja}
"""


def test_every_path_in_the_settings_may_start_in_the_home_folder(tiny_model, tmp_path, monkeypatch):
    shutil.copytree(tiny_model, tmp_path / "model")
    save_tiny_encoder(tmp_path / "encoder")
    save_adapter(tmp_path / "adapters" / "mine", tiny_model)
    for name, text in {"config.yaml": CONFIG, "keys": "secret", "template.jinja": "Hi"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("HOME", str(tmp_path))

    config, settings = load(Path("~/config.yaml"))
    hardware = Hardware([2], 0)
    preflight.check(pin(place(settings, hardware)), hardware)
    assert settings.models[0].name == "~/model"
    assert settings.api.access.api_keys() == settings.api.access.admin_keys() == ["secret"]
    assert config["http_options"]["ssl_keyfile"] == str(tmp_path / "key.pem")


def test_the_home_of_an_unknown_user_is_a_missing_model():
    with pytest.raises(ModelError, match="'~nobody-at-all/model' is not a folder"):
        Checkpoint.open("~nobody-at-all/model")
