import shutil
from contextlib import contextmanager

import openai
import pytest
import torch

from prefixserve.configs.engine import LoraSettings
from prefixserve.router.frontend.lora.registry import AdapterRegistry
from prefixserve.router.frontend.lora.table import LocalStore
from prefixserve.workers.serving.in_process import InProcessGenerator
from support.adapters import peft_model, save_adapter
from support.api_server import ApiServer, generating_model
from support.engines import make_engine

PROMPT = list(range(10, 50))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def adapters(tiny_model, root):
    places = {"fixed": "outside", "a": "allowed/a", "b": "allowed/team/b"}
    return {
        name: save_adapter(root / place, tiny_model, seed)
        for seed, (name, place) in enumerate(places.items())
    }


@pytest.fixture(scope="module")
def routers(tiny_model, root, adapters):
    """Starts routers over one engine and one store."""
    lora = LoraSettings(adapters={"fixed": adapters["fixed"].path}, folder=str(root / "allowed"))
    generator, store = InProcessGenerator(make_engine(tiny_model, lora=lora)), LocalStore()
    model = generating_model(tiny_model, generator)

    @contextmanager
    def start(**settings):
        with ApiServer(
            model, registry=AdapterRegistry({"tiny": lora}, store), **settings
        ) as server:
            yield server
        for name in store.names():
            store.delete(name)

    with generator:
        yield start


@pytest.fixture
def server(routers):
    with routers() as server:
        yield server


def load(server, name, path, **fields):
    body = {"lora_name": name, "lora_path": str(path), **fields}
    return server.http.post("/v1/load_lora_adapter", json=body)


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def complete(server, model, **extra):
    """The tokens, and how many of the prompt's were cached."""
    reply = server.client.completions.create(
        model=model,
        prompt=PROMPT,
        max_tokens=8,
        temperature=0,
        extra_body={"return_token_ids": True, "ignore_eos": True} | extra,
    )
    assert reply.model == model
    return reply.choices[0].token_ids, reply.usage.prompt_tokens_details.cached_tokens


def expected(model, adapter):
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    return peft_model(model, adapter).generate(torch.tensor([PROMPT]), **options)[0, 40:].tolist()


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


def test_adapters_are_listed_and_chosen_by_model(server, tiny_model, adapters):
    assert load(server, "team/b", "team/b").json()["id"] == "team/b"
    listed = [(each.id, getattr(each, "parent", None)) for each in server.client.models.list()]
    assert listed == [("tiny", None), ("fixed", "tiny"), ("team/b", "tiny")]
    assert server.client.models.retrieve("team/b").parent == "tiny"
    for name, adapter in {
        "tiny": None,
        "fixed": adapters["fixed"],
        "team/b": adapters["b"],
    }.items():
        assert complete(server, name)[0] == expected(tiny_model, adapter)
    assert (
        server.http.post("/tokenize", json={"model": "team/b", "prompt": "x"}).json()["count"] == 1
    )


def test_a_router_started_later_knows_what_another_loaded_and_unloaded(routers, server, adapters):
    load(server, "a", adapters["a"].path).raise_for_status()
    with routers() as later:
        assert complete(later, "a")[0] == complete(server, "a")[0]
        assert unload(later, "a").json()["deleted"]
        with pytest.raises(openai.NotFoundError, match="served: tiny, fixed"):
            complete(server, "a")
        assert unload(server, "a").status_code == 404


def test_an_adapter_reloaded_with_new_weights_reuses_nothing(server, tiny_model, root):
    save_adapter(root / "allowed/nightly", tiny_model, seed=20)
    load(server, "nightly", "nightly").raise_for_status()
    assert [complete(server, "nightly")[1] for _ in range(2)] == [0, 32]
    retrained = save_adapter(root / "allowed/nightly", tiny_model, seed=21)
    assert "loaded already" in refusal(load(server, "nightly", "nightly"))[1]
    load(server, "nightly", "nightly", load_inplace=True).raise_for_status()
    assert complete(server, "nightly") == (expected(tiny_model, retrained), 0)


def test_a_request_under_way_outlives_its_adapter(server):
    load(server, "a", "a").raise_for_status()
    options = {"model": "a", "prompt": PROMPT, "max_tokens": 300, "temperature": 0}
    options["extra_body"] = {"ignore_eos": True}
    whole = server.client.completions.create(**options).choices[0].text
    stream = server.client.completions.create(**options, stream=True)
    unload(server, "a").raise_for_status()
    assert "".join(chunk.choices[0].text for chunk in stream) == whole


def test_loading_is_confined_to_the_folder(server, root, adapters):
    allowed, outside = root / "allowed", root / "outside"
    (allowed / "link").symlink_to(outside)
    (allowed / "loop").symlink_to(allowed / "loop")
    shutil.copytree(outside, root / "allowed-too")
    for file in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copytree(outside, allowed / file)
        (allowed / file / file).unlink()
        (allowed / file / file).symlink_to(outside / file)
    escapes = [outside, "../outside", "a/../../outside", root / "allowed-too", root / "absent"]
    for path in (*escapes, "link", "adapter_config.json", "adapter_model.safetensors", "a\0"):
        status, message = refusal(load(server, "x", path))
        assert status == 400 and "must lie inside lora.folder" in message
    assert load(server, "x", "loop").status_code == load(server, "x", "x" * 999).status_code == 400
    (allowed / "latest").symlink_to("team/b")
    assert load(server, "x", "team/../latest").status_code == 200


def test_a_link_swapped_in_after_loading_is_not_served(server, tiny_model, root):
    folder = root / "allowed/swapped"
    save_adapter(folder, tiny_model, seed=30)
    load(server, "swapped", folder).raise_for_status()
    shutil.rmtree(folder)
    folder.symlink_to(root / "outside")
    with pytest.raises(openai.BadRequestError, match="changed on disk"):
        complete(server, "swapped")


def test_a_refused_adapter_is_not_registered(server, tiny_model, root):
    save_adapter(root / "allowed/dora", tiny_model, use_dora=True)
    for response, cause in [
        (load(server, "x", "dora"), "use_dora"),
        (load(server, "x", "team"), "has no adapter_config.json"),
        (load(server, "x", "a", model="other"), "allows loading adapters: tiny"),
        (load(server, "tiny", "a"), "a model's name"),
        (load(server, "fixed", "a", load_inplace=True), "in the server's config"),
        (unload(server, "fixed"), "in the server's config"),
    ]:
        assert response.status_code == 400 and cause in refusal(response)[1]
    assert [each.id for each in server.client.models.list()] == ["tiny", "fixed"]


def test_loading_is_off_by_default(api):
    for response in (load(api, "a", "a"), unload(api, "a")):
        assert response.status_code == 403 and "lora.folder" in refusal(response)[1]


def test_loading_needs_the_admin_key(routers, monkeypatch):
    monkeypatch.setenv("PREFIXSERVE_API_KEYS", "user")
    monkeypatch.setenv("PREFIXSERVE_ADMIN_KEY", "admin")
    with routers() as server:
        for key, status in {"wrong": 401, "user": 403, "admin": 200}.items():
            server.http.headers["authorization"] = f"Bearer {key}"
            assert load(server, "a", "a").status_code == unload(server, "a").status_code == status
