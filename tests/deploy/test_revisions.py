import pytest

from prefixserve.configs.settings import Settings
from prefixserve.deploy import app
from prefixserve.deploy.revisions import pin
from prefixserve.workers.building.assembly import describe_models
from prefixserve.workers.models.checkpoint import Checkpoint

REPOS = ("owner/model", "owner/draft", "owner/encoder")
ARGS = {
    "models": [{"model": REPOS[0], "speculation": {"drafter": "model", "draft_model": REPOS[1]}}],
    "encoders": [{"model": REPOS[2]}],
}


@pytest.fixture
def bound(monkeypatch):
    """The first argument that `build` gives to each replica class, by the class's name."""
    given = {}

    def bind(deployment, settings, *_):
        given[deployment.name.partition("-")[0]] = settings

    monkeypatch.setattr(app.serve.Deployment, "bind", bind)
    return given


def test_replicas_that_start_after_a_push_open_the_commits_of_the_build(hub, tiny_model, bound):
    commits = [hub.push(repo, tiny_model) for repo in REPOS]
    app.build(ARGS)
    assert "model.safetensors" not in hub.downloads
    for repo in REPOS:
        assert hub.push(repo, tiny_model) == Checkpoint.open(repo).commit

    model, encoder = bound["worker"], bound["encoder"]
    opened = [checkpoint for checkpoint, _ in describe_models(model)]
    opened.append(Checkpoint.open(encoder.model, encoder.revision))
    assert [checkpoint.commit for checkpoint in opened] == commits
    assert (bound["router"].models, bound["router"].encoders) == ((model,), (encoder,))


def test_a_revision_that_is_given_is_kept(hub, tiny_model):
    old, _ = hub.push(REPOS[0], tiny_model), hub.push(REPOS[0], tiny_model)
    assert pin(Settings(models=[{"model": REPOS[0], "revision": old}])).models[0].revision == old


def test_a_folder_is_left_as_it_is_even_if_only_other_nodes_have_it(tiny_model, caplog):
    settings = Settings(models=[{"model": tiny_model}], encoders=[{"model": "/on/other/nodes"}])
    assert pin(settings) == settings
    assert "/on/other/nodes" in caplog.text and tiny_model not in caplog.text
