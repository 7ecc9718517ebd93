import asyncio

import pytest

from prefixserve.configs.engine import LoraSettings
from prefixserve.router.frontend.lora.registry import AdapterRegistry
from prefixserve.router.frontend.lora.table import Entry, LocalStore, write_entry
from prefixserve.workers.common.protocol.errors import RequestError
from prefixserve.workers.common.protocol.requests import Adapter

ENTRY = Entry("tiny", Adapter("sql", bytes(range(32)), "/adapters/sql"))
VERSION_1 = (  # as the registry of 0.1.0 stored it
    b"\x80\x04\x95\xa9\x00\x00\x00\x00\x00\x00\x00\x8c\x1bprefixserve.router.adapters\x94\x8c\x05"
    b"Entry\x94\x93\x94\x8c\x04tiny\x94\x8c%prefixserve.workers.common.protocol.requests\x94\x8c\x07"
    b"Adapter\x94\x93\x94)\x81\x94]\x94(\x8c\x03sql\x94C \x00\x01\x02\x03\x04\x05\x06\x07\x08\t\n"
    b"\x0b\x0c\r\x0e\x0f\x10\x11\x12\x13\x14\x15\x16\x17\x18\x19\x1a\x1b\x1c\x1d\x1e\x1f\x94\x8c\r"
    b"/adapters/sql\x94eb\x86\x94\x81\x94."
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
