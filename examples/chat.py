"""Two turns of a chat, of which the second finds the first in the cache. Needs `make serve`."""

import os

from openai import OpenAI

client = OpenAI(base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"), api_key="none")
model, messages = client.models.list().data[0].id, []
for question in ("What is the capital of France?", "And of Italy?"):
    messages.append({"role": "user", "content": question})
    reply = client.chat.completions.create(
        model=model, messages=messages, temperature=0, max_tokens=16
    )
    messages.append(reply.choices[0].message)
    cached = reply.usage.prompt_tokens_details.cached_tokens
    print(f"{messages[-1].content} ({cached} of {reply.usage.prompt_tokens} tokens cached)")
