import asyncio
import os
import signal
import subprocess
import sys
import threading
import weakref
from itertools import count

import psutil
import pytest
from tqdm import TMonitor, tqdm

from prefixserve import LLM, SamplingParams
from prefixserve.configs.keys import parse
from prefixserve.configs.settings import ModelSettings
from prefixserve.configs.vllm.options import from_vllm
from prefixserve.workers.runner.runner import ModelRunner
from support.api_server import wait_until

GREEDY = SamplingParams(temperature=0)


def engine_of(llm):
    return llm._model().generator.loop._engine


def test_a_plain_import_loads_nothing_and_llm_needs_neither_ray_nor_fastapi(tiny_model):
    code = f"""
import sys, prefixserve
assert not {{"torch", "numpy", "pydantic"}} & set(sys.modules)
from prefixserve import *
llm = LLM({tiny_model!r}, kv_cache_gb=0.01, threads=1)
llm.chat([{{"role": "user", "content": "a"}}], SamplingParams())
assert not {{"ray", "fastapi", "starlette", "uvicorn"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "Processed prompts: 100%" in done.stderr


def test_ctrl_c_stops_the_work_and_leaves_it_usable(llm, monkeypatch):
    class Interrupting(tqdm):
        def update(self):
            os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    before = llm.generate("the cat", GREEDY)[0].outputs
    params = [SamplingParams(max_tokens=most, ignore_eos=True) for most in (1, *[2000] * 40)]
    steps = engine_of(llm).stats.steps
    submit, submitted, cancelled = ModelRunner.submit, count(), threading.Event()

    def submit_until_cancelled(*arguments):
        """Holds the engine after 100 steps, so that the long requests cannot finish first."""
        if next(submitted) >= 100:
            cancelled.wait()
        return submit(*arguments)

    monkeypatch.setattr(ModelRunner, "submit", submit_until_cancelled)
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["a"] * len(params), params, use_tqdm=Interrupting)
        wait_until(lambda: not asyncio.all_tasks(llm._runner._loop))
    finally:
        cancelled.set()
    wait_until(lambda: engine_of(llm).idle)
    assert engine_of(llm).stats.steps - steps < 2000 and engine_of(llm).load().blocks_used == 0
    assert llm.generate("the cat", GREEDY)[0].outputs == before


def test_it_works_inside_a_running_event_loop_as_in_a_notebook(llm):
    async def cell():
        return llm.generate("the cat", GREEDY)[0].outputs

    assert asyncio.run(cell()) == llm.generate("the cat", GREEDY)[0].outputs


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
def test_its_memory_and_threads_go_with_it(tiny_model, closes):
    threads = set(threading.enumerate())
    llm = LLM(tiny_model, kv_cache_gb=0.01, threads=1)
    llm.generate("the cat", use_tqdm=False)
    runner = engine_of(llm).runner
    held = [weakref.ref(each) for each in (runner.cache, runner.decoder)]
    del runner
    if closes:
        llm.close()
        llm.close()
        assert not any(each() is not None for each in held)
        with pytest.raises(RuntimeError, match="closed"):
            llm.generate("a")
    del llm
    wait_until(lambda: all(each() is None for each in held))

    def is_shared(thread):
        return isinstance(thread, TMonitor) or thread.name.startswith("tenant")

    wait_until(lambda: all(map(is_shared, set(threading.enumerate()) - threads)))


def test_two_ranks_answer_as_one_and_end_with_it(llm, tiny_model):
    params, before = SamplingParams(seed=3, n=2, logprobs=5), set(psutil.Process().children())
    small = {"kv_cache_gb": 0.01, "threads": 1, "max_step_tokens": 16}
    with LLM(tiny_model, tensor_parallel_size=2, **small) as ranks:
        [follower] = set(psutil.Process().children()) - before
        ours, expected = (each.generate("the cat", params)[0].outputs for each in (ranks, llm))
        assert ours == expected
    assert not follower.is_running()


def test_a_seed_repeats_a_whole_run_and_equal_prompts_still_differ(make_llm):
    first, second = (
        [each.outputs[0].token_ids for each in make_llm(seed=5).generate(["a", "a"])]
        for _ in range(2)
    )
    assert first == second and first[0] != first[1]


def test_prefix_caching_can_be_switched_off(make_llm):
    llm = make_llm(enable_prefix_caching=False)
    assert [llm.generate([3] * 40)[0].num_cached_tokens for _ in range(2)] == [0, 0]


def test_vllms_names_mean_our_keys():
    theirs = {
        "max_model_len": 512,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 64,
        "dtype": "half",
        "enforce_eager": True,
        "kv_cache_memory_bytes": 2**29,
        "max_loras": 2,
        "lora": {"max_rank": 8},
        "speculative_config": {"model": "small", "num_speculative_tokens": 3},
        "override_generation_config": {"max_new_tokens": 9},
        "tensor_parallel_size": 1,
        "quantization": None,
    }
    ours = {
        "max_context_tokens": 512,
        "max_running_sequences": 8,
        "max_step_tokens": 64,
        "dtype": "float16",
        "graphs": {"enabled": False},
        "kv_cache_gb": 0.5,
        "lora": {"max_resident": 2, "max_rank": 8},
        "speculation": {"drafter": "auto", "draft_model": "small", "max_drafts": 3},
        "requests": {"defaults": {"max_tokens": 9}},
    }
    assert parse(ModelSettings, from_vllm(theirs | {"model": "m"})) == ModelSettings(
        model="m", **ours
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"kv_cache_gib": 1}, "did you mean 'kv_cache_gb'"),
        ({"max_model_len": 64, "max_context_tokens": 32}, "is 64 already"),
        ({"max_model_len": 10**6}, "only 2048 positions"),
        ({"tensor_parallel_size": 3}, "tensor_parallel_size is 3.*possible sizes: 1, 2, 4"),
        ({"tensor_parallel_size": 2, "gpus_per_worker": 0.5}, "each rank needs a whole GPU"),
        ({"task": "transcription"}, "'transcription'"),
    ],
)
def test_a_wrong_keyword_is_named(tiny_model, keywords, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny_model, **keywords)


def test_one_that_is_dropped_as_the_program_ends_is_closed_before_the_exit(tiny_model):
    code = (
        "import torch; from prefixserve import LLM\n"
        "torch.cuda.empty_cache = lambda: print('closed')\n"
        f"LLM({str(tiny_model)!r}, device='cpu').generate('Hi', use_tqdm=False)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "closed\n"), done.stderr
