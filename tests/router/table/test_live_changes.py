"""Models that change, sleep and wake under two routers. Only Serve is simulated."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from prefixserve.configs.settings import Settings
from prefixserve.deploy import platform
from prefixserve.router.table import follower
from support.adapters import save_adapter
from support.changing import (
    SMALL,
    answers_alone,
    ask,
    body,
    cached_tokens,
    load,
    save_variant,
    states,
)
from support.cluster import wait_for
from support.encoders import save_tiny_encoder
from support.fake_serve import fake_serve


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [save_variant(tmp_path_factory.mktemp("variant"), seed) for seed in range(3)]


@pytest.fixture(scope="module")
def expected(folders):
    answers = [answers_alone(folder)[0] for folder in folders]
    assert len(set(answers)) == len(answers)
    return answers


def entry(name, folder, **settings):
    return {"model": folder, "served_model_name": name} | SMALL | settings


@pytest.mark.parametrize("memory_gb", [None, 0.6], ids=["beside it", "in its place"])
def test_a_replacement_fails_and_then_succeeds_with_no_bad_answer(folders, expected, memory_gb):
    with fake_serve({"models": [entry("chat", folders[0])], "memory_gb": memory_gb}) as serve:
        first, second = serve.endpoints

        def answers_during_load(**settings):
            seen = [ask(second, "chat")]
            with ThreadPoolExecutor() as pool:
                loading = pool.submit(load, first, "chat", folders[1], **settings)
                wait_for(lambda: seen.append(ask(second, "chat")) or loading.done())
            return loading.result(), set(seen)

        failed, seen = answers_during_load(kv_cache_gb=1e-9)
        assert failed.status_code == 400 and "kv_cache_gb" in failed.text
        assert seen == {expected[0]} == {ask(first, "chat")}
        loaded, seen = answers_during_load()
        assert loaded.json()["state"] == "ready" and seen <= set(expected[:2])
        assert {ask(first, "chat"), ask(second, "chat")} == {expected[1]}
        assert serve.most_workers == (1 if memory_gb else 2)
        wait_for(lambda: len(serve.workers) == 1 and len(serve.deployed) == 2)


def test_three_models_take_turns_under_a_budget_for_two(folders, expected):
    models = [entry(f"m{n}", folder, on_demand=True) for n, folder in enumerate(folders)]
    rng = random.Random(0)
    with fake_serve({"models": models, "memory_gb": 1.1}) as serve:
        for route in ("/ready", "/v1/models", "/metrics", "/workers", "/models"):
            assert serve.endpoints[0].http.get(route).status_code == 200
        assert serve.endpoints[0].http.post("/reset_prefix_cache").status_code == 200
        assert serve.most_workers == 0
        asked = [(rng.choice(serve.endpoints), rng.randrange(3)) for _ in range(12)]
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(lambda each: ask(each[0], f"m{each[1]}"), asked))
        assert answers == [expected[number] for _, number in asked]
        assert serve.most_workers == 2
        refused = load(serve.endpoints[0], "large", folders[0], kv_cache_gb=2)
        assert refused.status_code == 400 and "memory_gb" in refused.text


def test_a_model_sleeps_when_idle_and_wakes_with_its_prefixes(folders, tmp_path):
    nap = entry("nap", folders[0], on_demand=True, idle_s=0.1, kv_disk={"path": str(tmp_path)})
    with fake_serve({"models": [nap]}) as serve:
        first, second = serve.endpoints

        def cached_tokens_after_sleep():
            wait_for(lambda: states(first) == {"nap": "sleeping"})
            return cached_tokens(second, "nap")

        assert cached_tokens_after_sleep() == 0
        assert cached_tokens_after_sleep() > 0


def test_the_copy_of_an_update_lasts_as_long_as_its_model(folders, expected, tmp_path, monkeypatch):
    def update(name):
        weights = {"weight_dir": folders[2]}
        first.http.post(f"/update_weights?model={name}", json=weights).raise_for_status()

    def copies():
        return {file.parent for file in tmp_path.glob("*/model.safetensors")}

    monkeypatch.setattr(follower, "OBSERVE_S", 0.05)
    shared = {"weight_updates": {"folder": str(tmp_path)}}
    nap = entry("nap", folders[0], on_demand=True, idle_s=0.1, **shared)
    with fake_serve({"models": [nap, entry("chat", folders[0], **shared)]}) as serve:
        first, second = serve.endpoints
        update("nap")
        of_nap = copies()
        update("chat")
        assert len(copies()) == 2
        assert load(first, "chat", folders[0], **shared).status_code == 200
        wait_for(lambda: copies() == of_nap and states(second)["nap"] == "sleeping")
        assert (ask(second, "nap"), ask(second, "chat")) == (expected[2], expected[0])

        update("chat")
        of_chat = copies() - of_nap
        serve.main_status = "DELETING"
    # A later deploy would start the loaded model again, with its update.
    assert copies() == of_chat and list(serve.deployed) == ["main"]


def test_encoders_come_and_go_and_a_config_is_applied_again(
    folders, expected, tmp_path, monkeypatch
):
    vectors = {"model": str(save_tiny_encoder(tmp_path)), "served_model_name": "vectors"}
    chat = entry("chat", folders[0])
    asleep = vectors | {"served_model_name": "asleep", "on_demand": True}
    with fake_serve({"models": [chat], "encoders": [asleep]}) as serve:
        first, second = serve.endpoints

        def embed(name):
            return second.http.post("/v1/embeddings", json={"model": name, "input": "a"})

        assert first.http.post("/models/load", json=vectors).json()["kind"] == "encoder"
        assert embed("vectors").json()["data"] == embed("asleep").json()["data"]
        assert "names of chat" in load(first, "other", folders[1], aliases=["chat"]).text
        worker = first.workers("chat")[0]["id"]
        replica = serve.workers[serve.platform.configured[0].id]
        assert serve.run(replica.make_handshake("other/chat")) is None
        reread = Settings(models=[chat, entry("later", folders[1], on_demand=True)])
        lines = serve.run(serve.routers[0].apply_config(reread))
        assert lines == ["unloaded asleep", "added later"]
        assert ask(second, "later") == expected[1]
        assert first.workers("chat")[0]["id"] == worker
        assert first.http.post("/models/unload", json={"model": "vectors"}).status_code == 200
        assert embed("vectors").status_code == embed("asleep").status_code == 404
        monkeypatch.setattr(platform, "estimate_available_memory", lambda: 2**20)
        assert "0.0 are free" in load(first, "chat", folders[1]).text
        assert first.http.post("/models/unload", json={"model": "vectors"}).status_code == 404


def test_a_failed_waking_says_why_and_the_next_request_tries_again(expected, tmp_path):
    folder = save_variant(tmp_path / "model", 0)
    weights = tmp_path / "model" / "model.safetensors"
    with fake_serve({"models": [entry("nap", folder, on_demand=True)]}) as serve:
        first, second = serve.endpoints
        hidden = weights.rename(tmp_path / "hidden")
        failed = first.http.post("/v1/completions", json=body("nap"))
        assert failed.status_code == 503 and "has no model.safetensors" in failed.text
        hidden.rename(weights)
        wait_for(lambda: states(second) == {"nap": "sleeping"})
        assert ask(second, "nap") == expected[0]


def test_an_adapter_wakes_its_base_and_goes_with_its_folder(folders, expected, tmp_path):
    save_adapter(tmp_path / "tuned", folders[0])
    base = entry("base", folders[0], on_demand=True, idle_s=0.1, lora={"folder": str(tmp_path)})
    with fake_serve({"models": [base]}) as serve:
        first, second = serve.endpoints
        adapter = {"lora_name": "tuned", "lora_path": "tuned"}
        assert first.http.post("/v1/load_lora_adapter", json=adapter).status_code == 200
        wait_for(lambda: states(first) == {"base": "sleeping"})
        adapted = ask(second, "tuned")
        assert adapted != expected[0]
        refused = load(first, "tuned", folders[2])  # It would answer in the adapter's place.
        assert refused.status_code == 400 and "name of a loaded adapter" in refused.text
        assert ask(second, "tuned") == adapted
        assert load(first, "base", folders[1]).status_code == 200
        assert second.http.post("/v1/completions", json=body("tuned")).status_code == 404


@pytest.mark.parametrize("checked_first", ["model", "adapter"])
def test_of_a_model_and_an_adapter_that_race_for_a_name_one_is_refused(
    folders, tmp_path, monkeypatch, checked_first
):
    save_adapter(tmp_path / "tuned", folders[0])
    base = entry("base", folders[0], lora={"folder": str(tmp_path)})
    with fake_serve({"models": [base]}) as serve:
        first, second = serve.endpoints
        adapter = {"lora_name": "both", "lora_path": "tuned"}
        loads = {
            "model": partial(load, first, "both", folders[1]),
            "adapter": partial(second.http.post, "/v1/load_lora_adapter", json=adapter),
        }
        # Each of these runs between a load's first check and its write.
        owner, step = serve.platform, "capacity"
        if checked_first == "adapter":
            owner, step = serve.routers[1]._adapters, "_read"
        interrupted, original = loads.pop(checked_first), getattr(owner, step)
        [other] = loads.values()

        def load_the_other(*arguments):
            monkeypatch.setattr(owner, step, original)
            other().raise_for_status()
            return original(*arguments)

        monkeypatch.setattr(owner, step, load_the_other)
        assert interrupted().status_code == 400
        listed = first.http.get("/v1/models/both").json()
        assert listed.get("parent") == ("base" if checked_first == "model" else None)
        unloading = first.http.post("/v1/unload_lora_adapter", json={"lora_name": "both"})
        assert unloading.status_code == (200 if checked_first == "model" else 404)


def test_metrics_name_only_the_models_that_the_caller_may_see(folders, tmp_path):
    (tmp_path / "admin").write_text("key-of-admin")
    (tmp_path / "tenants.yaml").write_text(
        "tenants: [{keys: key-of-ann, models: [open, anns]}, {keys: key-of-bob, models: [open]}]"
    )
    access = {"tenants_file": f"{tmp_path}/tenants.yaml", "admin_key_file": f"{tmp_path}/admin"}
    models = [entry(name, folders[0], on_demand=True) for name in ("open", "anns", "secret")]
    encoders = [{"model": str(save_tiny_encoder(tmp_path / "e")), "served_model_name": "vectors"}]
    config = {"models": models, "encoders": encoders, "vllm_metrics": True}
    seen = {"nobody": {"open"}, "ann": {"open", "anns"}}
    seen["admin"] = {"open", "anns", "secret", "vectors"}
    with fake_serve(config | {"api": {"access": access}}) as serve:
        for caller, names in seen.items():
            headers = {"authorization": f"Bearer key-of-{caller}"}
            page = serve.endpoints[0].http.get("/metrics", headers=headers).text
            assert {name for name in seen["admin"] if f'"{name}"' in page} == names


def test_a_trainers_routes_wake_an_on_demand_model_if_they_need_it(folders, expected):
    with fake_serve({"models": [entry("nap", folders[0], on_demand=True, idle_s=0.1)]}) as serve:
        server = serve.endpoints[0]

        def call_when_asleep(route, **fields):
            wait_for(lambda: states(server) == {"nap": "sleeping"})
            serve.most_workers = 0
            server.http.post(route, json=fields or None).raise_for_status()
            return serve.most_workers

        assert call_when_asleep("/sleep?level=2") == 0
        assert call_when_asleep("/update_weights", weight_dir=folders[2]) == 1
        assert call_when_asleep("/wake_up") == 1
        assert ask(server, "nap") == expected[2]
