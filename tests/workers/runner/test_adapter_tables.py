"""Adapters that change the embeddings or the output layer, against PEFT."""

import peft
import pytest
import torch
import transformers

from support.adapters import adapter_in
from support.checkpoints import VOCABULARY, save_tiny_model, tiny_tokenizer
from support.engines import ON_GPU, make_engine, make_request, run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on tied weights

PROMPT = list(range(10, 40))
NEW_IDS = list(range(VOCABULARY, VOCABULARY + 5))
BOTH = ["embed_tokens", "lm_head"]
GEMMA = {  # tied tables, scaled embeddings and a soft cap on the logits
    "tie_word_embeddings": True,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "global_head_dim": 32,
}
OPTIONS = {
    "lora": {"target_modules": [*BOTH, "q_proj"]},
    "input_lora": {"target_modules": ["embed_tokens"]},
    "tied_lora": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "replaced": {"modules_to_save": BOTH},
    "replaced_input": {"modules_to_save": ["embed_tokens"]},
    "replaced_tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": [39, 12, 77]},
    "tokens_apart": {"trainable_token_indices": {"embed_tokens": [12], "lm_head": [5, 90]}},
    "resized": {"target_modules": BOTH},
    "resized_tokens": {"trainable_token_indices": [12, 39]},
    "enlarged": {"target_modules": BOTH},
    "enlarged_replaced": {"modules_to_save": BOTH},
    "enlarged_tokens": {"trainable_token_indices": [12, *NEW_IDS]},
    # This one is saved without its tables, so only the trained rows give the new tokens.
    "enlarged_rows": {"trainable_token_indices": dict.fromkeys(BOTH, NEW_IDS)},
}


def base_model(model, name):
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if name.startswith("resized"):
        base.resize_token_embeddings(VOCABULARY - 7)
    if name.startswith("enlarged"):
        base.resize_token_embeddings(VOCABULARY + len(NEW_IDS), mean_resizing=False)
    return base


def save_trained(folder, model):
    """Write the adapter that `folder` is named after, with all its trainable weights moved."""
    name = folder.name
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        base = base_model(model, name)
        if name.startswith("resized"):  # such fine-tunes also initialise their new tokens' rows
            base.get_input_embeddings().weight.data[15:20].normal_(std=0.1)
        options = {"r": 4, "target_modules": ["q_proj"]} | OPTIONS[name]
        adapted = peft.get_peft_model(base, peft.LoraConfig(**options))
        for parameter in filter(lambda each: each.requires_grad, adapted.parameters()):
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    adapted.save_pretrained(folder, save_embedding_layers=name != "enlarged_rows" and "auto")
    if name.startswith("enlarged"):
        tiny_tokenizer().save_pretrained(folder)
    return adapter_in(folder)


def prompt_for(adapter):
    return PROMPT + NEW_IDS if adapter and adapter.name.startswith("enlarged") else PROMPT


def request_for(adapter, **fields):
    fields |= {"adapter": adapter, "logprobs": 0, "prompt_logprobs": True}
    return make_request(prompt_for(adapter), 6, **fields)


def assert_matches_peft(model, adapter, output):
    oracle = base_model(model, adapter.name if adapter else "")
    if adapter:
        oracle = peft.PeftModel.from_pretrained(oracle, adapter.path).eval()
    [delta] = output.deltas
    prompt = prompt_for(adapter)
    tokens = torch.tensor(prompt + delta.token_ids)
    with torch.no_grad():
        expected = oracle(tokens[None]).logits[0, :-1].log_softmax(-1)
    assert delta.token_ids == expected[len(prompt) - 1 :].argmax(-1).tolist(), adapter
    actual = [each.logprob for each in [*output.prefill.logprobs, *delta.logprobs] if each]
    chosen = expected.gather(1, tokens[1:, None])[:, 0]
    assert actual == pytest.approx(chosen.tolist(), abs=3e-4), adapter


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"tie_word_embeddings": False}),
        ("gemma4_text", GEMMA),
    ],
)
def test_each_kind_matches_peft_while_they_share_steps_and_slots(tmp_path, family, config):
    model = save_tiny_model(tmp_path / "model", family, **config)
    adapters = [None, *(save_trained(tmp_path / name, model) for name in OPTIONS)]
    engine = make_engine(model, lora={"folder": ".", "max_resident": 3}, max_step_tokens=48)
    together = run(engine, *map(request_for, adapters))
    for adapter, output in zip(adapters, together, strict=True):
        assert_matches_peft(model, adapter, output)
        [alone] = run(engine, request_for(adapter, salt="alone", speculative=False))
        assert ON_GPU or alone.deltas[0].logprobs == output.deltas[0].logprobs
