"""Adapter entries that any release has stored can still be read."""

import asyncio

import pytest

from prefixserve.configs.engine import LoraSettings
from prefixserve.router.frontend.lora.registry import AdapterRegistry
from prefixserve.router.frontend.lora.table import Entry, LocalStore, write_entry
from prefixserve.workers.common.protocol.errors import RequestError
from prefixserve.workers.common.protocol.requests import Adapter

ENTRY = Entry("tiny", Adapter("sql", bytes(range(32)), "/adapters/sql"))
# The pickle that 0.1.0 wrote for this entry. It is in hex, so that renaming modules across the
# repository cannot change the module names inside it.
VERSION_1 = bytes.fromhex(
    "800495a9000000000000008c1b70726566697873657276652e726f757465722e6164617074657273948c05456e74"
    "72799493948c0474696e79948c2570726566697873657276652e776f726b6572732e70726f746f636f6c2e726571"
    "7565737473948c07416461707465729493942981945d94288c0373716c944320000102030405060708090a0b0c0d"
    "0e0f101112131415161718191a1b1c1d1e1f948c0d2f61646170746572732f73716c946562869481942e"
)
VERSION_2 = (
    b'{"version": 2, "model": "tiny", "name": "sql", "digest": "000102030405060708090a0b0c0d0e0f'
    b'101112131415161718191a1b1c1d1e1f", "path": "/adapters/sql"}'
)


def registry(**values):
    store = LocalStore()
    for name, value in values.items():
        store.put(name, value, replace=False)
    return AdapterRegistry({"tiny": LoraSettings(folder="/adapters")}, store)


@pytest.mark.parametrize("value", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_an_entry_of_any_version_so_far_is_read(value):
    assert asyncio.run(registry(sql=value).find("sql")) == ENTRY


def test_entries_are_written_in_the_latest_version():
    assert write_entry(ENTRY) == VERSION_2


def test_a_folder_whose_name_is_not_utf8_is_kept():
    entry = Entry("tiny", Adapter("sql", b"digest", "/adapters/\udce9"))
    assert asyncio.run(registry(sql=write_entry(entry)).find("sql")) == entry


def test_an_entry_of_a_later_version_is_refused_by_name_and_hides_no_other():
    adapters = registry(sql=VERSION_1, later=b'{"version": 3}')
    with pytest.raises(RequestError, match="'later' is stored in format 3"):
        asyncio.run(adapters.find("later"))
    assert asyncio.run(adapters.entries()) == [ENTRY]
