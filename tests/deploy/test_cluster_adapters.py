import torch

from support.adapters import peft_model, save_adapter
from support.cluster import kill

PROMPT = list(range(10, 50))


def test_a_loaded_adapter_reaches_every_router_and_worker_and_their_successors(
    cluster, tiny_model, adapter_folder
):
    adapter = save_adapter(adapter_folder / "poet", tiny_model)
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    tokens = peft_model(tiny_model, adapter).generate(torch.tensor([PROMPT]), **options)[0, 40:]
    body = {"model": "poet", "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}

    def served_by():
        """Each request opens a connection, and so goes to either router."""
        replies = [cluster.http.post("/v1/completions", json=body) for _ in range(12)]
        for reply in replies:
            assert reply.raise_for_status().json()["choices"][0]["token_ids"] == tokens.tolist()
        return {reply.headers["x-worker-id"] for reply in replies}

    load = {"lora_name": "poet", "lora_path": "poet"}
    cluster.http.post("/v1/load_lora_adapter", json=load).raise_for_status()
    try:
        assert cluster.http.post("/v1/load_lora_adapter", json=load).status_code == 400
        first = served_by()
        for worker in cluster.workers("tiny"):
            kill(worker)
        cluster.restart_routers()
        cluster.wait_for_workers("tiny", 2)
        assert served_by().isdisjoint(first)
        assert "poet" in [model.id for model in cluster.client.models.list()]
    finally:
        cluster.http.post("/v1/unload_lora_adapter", json={"lora_name": "poet"})
    assert {cluster.http.post("/v1/completions", json=body).status_code for _ in range(12)} == {404}
