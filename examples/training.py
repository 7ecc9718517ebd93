"""A few steps of GRPO-style training, with a reward for each letter e. Needs no server."""

import sys

import torch
from transformers import AutoModelForCausalLM

from prefixserve import LLM, SamplingParams

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPERATURE = 0.9

policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-5)
llm = LLM(MODEL, dtype="float32", logprobs_mode="processed_logprobs")

for step in range(4):
    params = SamplingParams(
        n=8, max_tokens=8, ignore_eos=True, temperature=TEMPERATURE, logprobs=0, seed=step
    )
    [result] = llm.generate("My favourite thing is", params, use_tqdm=False)
    answers = result.outputs
    rewards = torch.tensor([float(each.text.count("e")) for each in answers])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

    ids = torch.tensor([result.prompt_token_ids + each.token_ids for each in answers])
    start = len(result.prompt_token_ids)
    logits = policy(ids).logits[:, start - 1 : -1] / TEMPERATURE
    logprobs = logits.log_softmax(-1).gather(-1, ids[:, start:, None]).sum((1, 2))
    gap = (logprobs - torch.tensor([each.cumulative_logprob for each in answers])).abs().max()
    print(f"step {step}: reward {rewards.mean():.2f}, largest gap in logprobs {gap:.3f}")

    optimizer.zero_grad()
    (-advantages * logprobs).mean().backward()
    optimizer.step()
    llm.update_weights(policy.named_parameters(), weight_version=step + 1)
