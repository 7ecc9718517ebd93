import asyncio

import httpx
import openai
import pytest

from prefixserve.configs.api import ApiSettings, ResponseStoreSettings
from prefixserve.router.api.app import create_local_app
from prefixserve.router.api.openai.responses.store import ResponseStore, StoredResponse
from prefixserve.workers.common.protocol.errors import Unavailable
from support.agent_replies import CITY, RESPONSES, call, pieces, post, prompt_of, streamed, whole
from support.api_server import ApiServer, generating_model
from support.replies import refusal

TOOLS = [{"type": "function", "name": "weather", "parameters": CITY}, {"type": "shell"}]
QUESTION = {"role": "user", "content": "Rain in Oslo?"}


def test_a_continued_conversation_has_the_prompt_of_its_full_history(thinker):
    script = thinker.script
    calls = f"{call('weather', city='Oslo')}\n{call('shell', commands=['date'])}"
    script.script = pieces(f"<think>Look.</think>Wait.{calls}")
    asked = {"tools": TOOLS, "instructions": "Be brief."}
    previous = streamed(thinker, RESPONSES, input=[QUESTION], **asked)[-1]["response"]
    history, referring = [QUESTION], [QUESTION]
    script.script = ["It rains."]
    result = {"type": "function_call_output", "call_id": previous["output"][2]["call_id"]}
    for new in result | {"output": "wet"}, {"role": "user", "content": "And Bergen?"}:
        history += [*previous["output"], new]
        referring += [{"type": "item_reference", "id": item["id"]} for item in previous["output"]]
        referring.append(new)
        whole(thinker, RESPONSES, input=history, store=False, **asked)
        expected = prompt_of(script)
        whole(thinker, RESPONSES, input=referring, **asked)
        assert prompt_of(script) == expected
        id = previous["id"]
        previous = whole(thinker, RESPONSES, input=[new], previous_response_id=id, **asked)
        assert prompt_of(script) == expected and previous["previous_response_id"] == id
    whole(thinker, RESPONSES, previous_response_id=previous["id"])
    assert "Be brief." not in prompt_of(script) and "wet" in prompt_of(script)


def test_a_response_is_got_as_it_was_sent_until_it_is_deleted(api):
    made = whole(api, RESPONSES, metadata={"a": "b"}, request_id="chosen")
    assert made["store"] and api.http.get(f"{RESPONSES}/{made['id']}").json() == made
    api.client.responses.create(model="tiny", input=[{"id": made["output"][0]["id"]}])
    api.client.responses.delete(made["id"])
    for id in made["id"], whole(api, RESPONSES, store=False)["id"]:
        for use in api.client.responses.retrieve, api.client.responses.delete:
            with pytest.raises(openai.NotFoundError):
                use(id)
        error = refusal(post(api, RESPONSES, previous_response_id=id))
        assert (error.code, error.param) == ("previous_response_not_found", "previous_response_id")
    with pytest.raises(openai.NotFoundError, match="Item with id"):
        api.client.responses.create(model="tiny", input=[{"id": made["output"][0]["id"]}])


def test_only_its_tenant_reaches_a_response_and_its_reset_deletes_it(
    tiny_model, script, monkeypatch
):
    monkeypatch.setenv("PREFIXSERVE_API_KEYS", "ann,bob")
    monkeypatch.setenv("PREFIXSERVE_ADMIN_KEY", "boss")
    ann, bob, boss = ({"x-api-key": key} for key in ("ann", "bob", "boss"))
    with ApiServer(generating_model(tiny_model, script)) as server:
        made = whole(server, RESPONSES, headers=ann)
        url, tenant = f"{RESPONSES}/{made['id']}", script.last.tenant.id
        answers = [
            server.http.get(url, headers=bob),
            server.http.delete(url, headers=bob),
            post(server, RESPONSES, bob, input=[{"id": made["output"][0]["id"]}]),
            post(server, RESPONSES, bob, previous_response_id=made["id"]),
            server.http.get(url),
        ]
        assert [answer.status_code for answer in answers] == [404, 404, 404, 400, 401]
        for reset, status in ({}, 200), ({"tenant": "other"}, 200), ({"tenant": tenant}, 404):
            server.http.post("/reset_prefix_cache", json=reset, headers=boss).raise_for_status()
            assert server.http.get(url, headers=ann).status_code == status


def test_a_server_that_stores_nothing_says_so(tiny_model, script):
    model = generating_model(tiny_model, script)
    with ApiServer(model, stored_responses={"enabled": False}) as server:
        made = whole(server, RESPONSES, store=True)
        error = refusal(post(server, RESPONSES, previous_response_id=made["id"]))
    assert not made["store"] and "stores no responses" in error.message


def test_stored_items_count_towards_the_limit_on_a_body(tiny_model, script):
    with ApiServer(generating_model(tiny_model, script), limits={"body_bytes": 2000}) as server:
        reference = {"id": whole(server, RESPONSES)["output"][0]["id"]}
        assert post(server, RESPONSES, input=[reference] * 2).status_code == 200
        assert post(server, RESPONSES, input=[reference] * 20).status_code == 413


def stored(*history):
    return StoredResponse(b"{}", b"{}", history, ())


def kept(store, tenant, ids):
    return list(asyncio.run(store.read(tenant, ids)))


def test_the_tenant_that_holds_the_most_loses_its_least_recently_used():
    store = ResponseStore(ResponseStoreSettings(memory_gb=45_000 / 2**30))
    store.put("ann", "a", stored(b"a" * 10_000))
    for name in "bcde":
        assert store.put("bob", name, stored(name.encode() * 10_000))
        kept(store, "bob", "b")
    assert not store.put("bob", "f", stored(b"f" * 50_000))
    assert (kept(store, "ann", "a"), kept(store, "bob", "bcdef")) == (["a"], ["b", "d", "e"])


def test_turns_share_their_items_and_free_them_when_they_expire():
    now = [0]
    store = ResponseStore(ResponseStoreSettings(idle_s=10), lambda: now[0])
    for turn in range(1, 21):
        store.put("ann", str(turn), stored(*(bytes([n]) * 10_000 for n in range(turn))))
    assert 200_000 < store.size_bytes < 220_000
    for now[0], asked, expected in (9, "1", ["1"]), (18, "12", ["1"]), (28, "1", []):
        assert kept(store, "ann", asked) == expected
    assert store.size_bytes == 0


def test_routers_find_and_delete_each_others_responses():
    here, there = answering = [ResponseStore(ResponseStoreSettings()) for _ in range(2)]

    async def ask(query):
        return [store.answer(query) for store in answering]

    here.share(ask, routers=2)
    for id in "abc":
        there.put("ann", id, stored(b"item"))
    assert asyncio.run(here.read("ann", "a", with_history=True)) == {"a": stored(b"item")}
    assert kept(here, "bob", "a") == []
    assert asyncio.run(here.delete("ann", "a")) and kept(there, "ann", "ab") == ["b"]
    answering.pop()
    for work in here.read("ann", "b"), here.delete_all("ann"):
        with pytest.raises(Unavailable):
            asyncio.run(work)
    answering.append(there)
    asyncio.run(here.delete_all("ann"))
    assert kept(there, "ann", "bc") == []


def test_the_application_of_a_batch_job_stores_responses_too(tiny_model, script):
    app = create_local_app(ApiSettings(), generating_model(tiny_model, script))

    async def converse():
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            first = (await client.post(RESPONSES, json={"input": "Oslo?"})).json()
            await client.post(
                RESPONSES, json={"input": "And?", "previous_response_id": first["id"]}
            )

    asyncio.run(converse())
    assert "Oslo?" in prompt_of(script) and "And?" in prompt_of(script)
