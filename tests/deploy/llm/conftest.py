import pytest

from prefixserve import LLM

SMALL = {"kv_cache_gb": 0.02, "threads": 1, "device": "cpu"}


@pytest.fixture(scope="package")
def llm(tiny_model):
    with LLM(tiny_model, enable_lora=True, **SMALL) as llm:
        yield llm


@pytest.fixture
def make_llm(tiny_model):
    made = []

    def make(model=tiny_model, **keywords):
        made.append(LLM(model, **SMALL | keywords))
        return made[-1]

    yield make
    for llm in made:
        llm.close()
