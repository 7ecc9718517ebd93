"""What `POST /models/load` may name."""

import pytest

from prefixserve.configs.settings import ModelSettings, Settings
from prefixserve.router.api.errors import Forbidden
from prefixserve.router.table.sources import Sources


def check(entry, trusted=True, configured=None, **loading):
    settings = Settings(models=[{"model": "org/first"} | (configured or {})], loading=loading)
    Sources(settings).check(ModelSettings(**{"model": "org/first"} | entry), trusted)


def test_by_default_an_admin_names_any_weights_and_inline_templates(tmp_path):
    check({"model": str(tmp_path), "requests": {"chat_template": "{{ messages }}"}})
    check({"model": "org/other:Q4_K_M"})


@pytest.mark.parametrize(
    ("entry", "key"),
    [
        ({"requests": {"chat_template": "keys.txt"}}, "requests.chat_template"),
        ({"kv_disk": {"path": "tier"}}, "kv_disk.path"),
        ({"images": {"allowed_hosts": ["images.example"]}}, "images.allowed_hosts"),
    ],
)
def test_other_files_and_hosts_are_refused_unless_the_config_has_them(entry, key):
    with pytest.raises(Forbidden, match=key):
        check(entry)
    check(entry, configured=entry)


def test_folders_confine_every_path_with_links_resolved(tmp_path):
    inside = tmp_path / "models"
    inside.mkdir()
    (inside / "link").symlink_to(tmp_path)
    folders = [str(inside)]
    check({"model": f"{inside}/a", "kv_disk": {"path": f"{inside}/tier"}}, folders=folders)
    for path in (f"{inside}/../b", f"{inside}/link/b", f"{inside}-2", "b.gguf"):
        draft = {"speculation": {"drafter": "model", "draft_model": path}}
        for entry in ({"model": path}, draft, {"lora": {"folder": path}}):
            with pytest.raises(Forbidden, match=r"loading\.folders"):
                check(entry, folders=folders)


def test_repositories_match_patterns_and_a_folder_of_such_a_name_is_a_path(tmp_path, monkeypatch):
    allowed = {"repositories": ["org/*"], "folders": []}
    check({"model": "org/b:Q8_0"}, **allowed)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "org" / "b").mkdir(parents=True)
    for model in ("other/b", "org/b", "org/../b"):
        with pytest.raises(Forbidden):
            check({"model": model}, **allowed)


def test_a_caller_without_a_key_on_an_open_server_gets_only_what_is_listed(tmp_path):
    check({"model": "org/first"}, trusted=False)
    check({"model": "org/b"}, trusted=False, repositories=["org/b"])
    for model in ("org/b", str(tmp_path)):
        with pytest.raises(Forbidden):
            check({"model": model}, trusted=False)
