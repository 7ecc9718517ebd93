"""`kv_cache_dtype`. Its arithmetic is tested with the kernels, and the promise in test_equality."""

from unittest import mock

import pytest
import torch
from pydantic import ValidationError

from prefixserve.configs.engine import EngineSettings
from prefixserve.kernels.interface import BackendUnavailable
from prefixserve.workers.building import assembly
from prefixserve.workers.models.layout import CacheLayout, CacheSpec
from support.backends import CUDA, ON_GPU, backend
from support.checkpoints import VOCABULARY, save_tiny_model
from support.configs import DEEPSEEK, SMALL_GEMMA4
from support.engines import make_engine, make_request, run
from support.fake_runner import FixedCosts


def test_int8_holds_nearly_twice_the_tokens_under_another_identity(tmp_path):
    model = save_tiny_model(tmp_path, dtype=torch.bfloat16)
    usual, int8 = (make_engine(model, kv_cache_dtype=name).worker_info for name in ("auto", "fp8"))
    assert int8.capacity.blocks / usual.capacity.blocks == pytest.approx(256 / 136, rel=0.01)
    assert int8.identity != usual.identity and int8.worker_identity.kv_dtype == "torch.int8"


def test_layers_that_share_a_level_still_do_with_their_scales():
    specs = {0: CacheSpec(1, 256, 512), 1: CacheSpec(1, 256, 512), 2: CacheSpec(1, 512)}
    layout = CacheLayout.of(specs, scaled=True)
    assert (layout.depth, layout.level_values, layout.windows) == (1, 1040, (None, 512))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        (f"{CUDA}-float32", DEEPSEEK | {"num_hidden_layers": 1}),
        ("cuda-float32" if ON_GPU else "cpu-bfloat16", SMALL_GEMMA4),
    ],
    ids=["latent", "shared"],
)
def test_forked_samples_over_int8_agree_with_the_reference(name, fields, tmp_path):
    model = save_tiny_model(tmp_path, dtype=torch.bfloat16, **fields, initializer_range=0.05)
    graphs, scores = {"batch_sizes": (2,), "token_counts": (2,)}, []
    for kernels in (backend(f"{name}-int8"), backend("reference-float32-int8")):
        with mock.patch.object(assembly, "calibrate", lambda *_: FixedCosts()):
            engine = make_engine(model, kernels, graphs=graphs, max_step_tokens=24)
        forced = {"logit_bias": {9: 100.0}, "logprobs": VOCABULARY}
        [output] = run(engine, make_request(range(3, 24), 3, 1.0, 2, **forced))
        entries = [entry for delta in output.deltas for entry in delta.logprobs]
        scores.append(torch.tensor([[value for _, value in sorted(e.top)] for e in entries]))
    assert (scores[0] - scores[1]).abs().mean() < 0.01 < scores[1].std() / 10


def test_a_type_that_cannot_be_stored_is_refused():
    with pytest.raises(ValidationError, match=r"(?s)kv_cache_dtype.*'int8'.*fp8_e5m2"):
        EngineSettings(kv_cache_dtype="fp8_e5m2")
    with pytest.raises(BackendUnavailable, match=r"kv_cache_dtype is torch\.bfloat16"):
        backend(f"{CUDA}-float16-bfloat16")
