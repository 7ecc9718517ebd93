"""The table's rules, with routers and Serve played by the test."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefixserve.configs.keys import ConfigError
from prefixserve.router.frontend.lora.table import LocalStore
from prefixserve.router.table import planning
from prefixserve.router.table.entries import MAIN, Entry, Phase, Role, Table, UnreadableTable
from prefixserve.router.table.planning import RouterStatus, ServeStatus
from prefixserve.router.table.store import TableStore

VERSION_1 = {
    "version": 1,
    "build": "b",
    "entries": [
        {
            "id": "1",
            "key": "1",
            "names": ["chat"],
            "is_encoder": False,
            "settings": {"model": "org/chat"},
            "deployments": [["", "worker-0-chat"]],
            "role": "serving",
            "phase": "awake",
            "holders": ["r"],
        }
    ],
}


def entry(name, memory=1.0, id=None, **fields):
    fields = {"on_demand": True, "deployments": [(MAIN, name)], "settings": {}} | fields
    id = id or name
    return Entry(id=id, key=id, names=[name], is_encoder=False, needs={"memory": memory}, **fields)


def awake(name, memory=1.0, **fields):
    return entry(name, memory, phase=Phase.AWAKE, woke_at=1, ready_at=2, **fields)


def step(table, statuses, now, budget=2, serve_status=None, router="r"):
    planning.record_router_statuses(table, router, statuses, now)
    planning.record_serve_status(table, serve_status or ServeStatus(), now)
    planning.advance(table, {"memory": budget}, 600, now)
    return {each.id: each.phase for each in table.entries}


def test_the_least_recently_used_idle_model_makes_room_and_only_then_the_next_wakes():
    table = Table(entries=[awake("a", used_at=9), awake("b", used_at=5), entry("c")])
    wanted = {"c": RouterStatus(wants=True)}
    assert step(table, wanted, 10) == {"a": "awake", "b": "stopping", "c": "asleep"}
    assert step(table, wanted, 11) == {"a": "awake", "b": "stopping", "c": "asleep"}
    stopped = ServeStatus(stopped=frozenset("b"))
    assert step(table, wanted, 12, serve_status=stopped) == {
        "a": "awake",
        "b": "asleep",
        "c": "awake",
    }


def test_a_small_model_is_spared_when_a_large_one_has_to_go_anyway():
    table = Table(entries=[awake("a", 0.2, used_at=1), awake("b", 1.5, used_at=5), entry("c")])
    assert step(table, {"c": RouterStatus(wants=True)}, 10)["a"] == "awake"
    assert table.get("b").phase == "stopping"


def test_a_model_sleeps_after_idle_s_unless_any_router_holds_it():
    table = Table(entries=[awake("a", idle_s=5, holders=["other"])])
    assert step(table, {}, 100) == {"a": "awake"}
    assert step(table, {}, 101, serve_status=ServeStatus(dead_routers=frozenset(["other"]))) == {
        "a": "awake"
    }
    assert step(table, {}, 106) == {"a": "stopping"}


def test_a_replacement_serves_only_once_every_router_is_ready_and_the_old_one_finishes():
    old = awake("a", id="old", on_demand=False, holders=["r"])
    table = Table(entries=[old, entry("b"), entry("a", id="new", role=Role.LOADING)])
    routers = ServeStatus(running_routers=frozenset("rs"))
    statuses = {"old": RouterStatus(keeps=True), "new": RouterStatus(wants=True, ready=True)}
    step(table, statuses, 10, serve_status=routers)
    assert table.named("a").id == "old"
    step(table, {"new": statuses["new"]}, 11, serve_status=routers, router="s")
    assert [each.id for each in table.with_role(Role.SERVING)] == ["new", "b"]
    assert step(table, statuses, 12)["old"] == "awake"
    assert step(table, {"new": statuses["new"]}, 13)["old"] == "stopping"


def test_a_replacement_that_cannot_fit_beside_the_old_model_gives_it_back_if_it_fails():
    old = awake("a", 2, id="old", on_demand=False, holders=["r"])
    table = Table(entries=[old, entry("a", 2, id="new", role=Role.LOADING)])
    statuses = {"old": RouterStatus(wants=True, admitted_at=1), "new": RouterStatus(wants=True)}
    assert step(table, statuses, 10) == {"old": "yielding", "new": "asleep"}
    assert step(table, statuses, 11) == {"old": "stopping", "new": "asleep"}
    stopped = ServeStatus(stopped=frozenset(["old", "new"]))
    assert step(table, statuses, 12, serve_status=stopped) == {"old": "asleep", "new": "awake"}
    step(table, statuses, 13, serve_status=ServeStatus(start_errors={"new": "bad weights"}))
    step(table, statuses, 14)
    assert step(table, statuses, 15, serve_status=stopped) == {"old": "awake"}
    assert table.failures == {"new": "bad weights"}


def test_a_model_that_fails_to_wake_gets_new_deployments_for_its_next_request():
    table = Table(entries=[entry("a")])
    step(table, {"a": RouterStatus(wants=True)}, 10)
    step(
        table,
        {"a": RouterStatus(wants=True)},
        11,
        serve_status=ServeStatus(start_errors={"a": "no file"}),
    )
    again = table.named("a")
    assert (again.phase, again.key, again.error) == ("asleep", "a", "no file")
    assert again.deployments[0][0] != MAIN and table.failures == {"a": "no file"}


def test_a_deploy_resets_the_configs_models_and_keeps_those_loaded_under_other_names():
    own = {"deployments": [("x-0", "worker")]}
    table = Table(
        build="first",
        entries=[awake("a", config_digest="1"), awake("b", **own), awake("c", **own)],
    )
    configured = [entry("c", id="c2", config_digest="2", on_demand=False)]
    for _ in range(2):  # each router of the deploy does it
        planning.adopt(table, "second", configured, 10)
    assert [each.id for each in table.with_role(Role.SERVING)] == ["c2", "b"]


def test_a_model_that_could_never_fit_is_refused():
    with pytest.raises(ConfigError, match=r"b needs 1.5 GiB .* there are 2, .* take 1"):
        planning.check_room([entry("a", on_demand=False), entry("b", 1.5)], {"memory": 2})


@pytest.mark.parametrize("seed", range(5))
def test_models_that_are_all_asked_without_pause_keep_to_the_budget_and_all_get_turns(seed):
    rng = random.Random(seed)
    table = Table(entries=[entry(name, rng.choice([0.5, 1, 2])) for name in "abcdef"])
    admitted = {(router, each.id): 0.0 for router in "rs" for each in table.entries}
    turns = dict.fromkeys(admitted, 0)
    for tick in range(1, 1200):
        router = rng.choice("rs")
        statuses = {}
        for each in table.entries:
            holds = router in each.holders and each.has_workers
            ready = each.has_workers and tick / 4 > each.woke_at + 1
            if holds and ready and admitted[router, each.id] != each.woke_at:
                admitted[router, each.id] = each.woke_at
                turns[router, each.id] += 1
            keeps = holds and admitted[router, each.id] == each.woke_at and rng.random() < 0.5
            statuses[each.id] = RouterStatus(keeps, True, admitted[router, each.id], ready)
        stopped = frozenset(each.id for each in table.entries if rng.random() < 0.3)
        step(table, statuses, tick / 4, serve_status=ServeStatus(stopped=stopped), router=router)
        assert sum(each.needs["memory"] for each in table.entries if each.phase != "asleep") <= 2
        assert all(each.has_workers for each in table.entries if each.holders)
    assert min(turns.values()) >= 3


def test_no_change_is_lost_when_routers_write_at_once():
    shared = LocalStore()

    def add_entries(router):
        store = TableStore(shared)
        for number in range(25):
            added = entry(f"{router}{number}")
            store.update(lambda table, new=added: table.get(new.id) or table.entries.append(new))

    with ThreadPoolExecutor() as pool:
        list(pool.map(add_entries, "rstu"))
    assert len(TableStore(shared).read().entries) == 100
    assert len(shared.names()) <= 32


def test_a_table_of_version_1_opens_and_a_later_one_is_refused_untouched():
    shared = LocalStore()
    shared.put("7", json.dumps(VERSION_1).encode(), False)
    assert TableStore(shared).read().named("chat").holders == ["r"]
    shared.put("8", b'{"version": 2, "entries": 0}', False)
    with pytest.raises(UnreadableTable, match="format 2"):
        TableStore(shared).update(lambda table: table.entries.clear())
    assert shared.names() == ["7", "8"]
