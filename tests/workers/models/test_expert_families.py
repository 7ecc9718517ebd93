"""Each family with experts, against transformers, from the layout that the hub has."""

import pytest

from support.checkpoints import random_model, save_model, tiny_config
from support.families import BACKENDS, assert_matches_transformers

SIZES = {"hidden_size": 72, "intermediate_size": 52, "num_experts_per_tok": 3}
FAMILIES = {
    "qwen3_moe": {"num_experts": 7, "moe_intermediate_size": 44, "mlp_only_layers": [0]},
    "mixtral": {"num_local_experts": 5, "sliding_window": 19},
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(family, backend, tmp_path):
    model = random_model(tiny_config(family, **SIZES | FAMILIES[family]))
    assert_matches_transformers(save_model(tmp_path, model), backend)
