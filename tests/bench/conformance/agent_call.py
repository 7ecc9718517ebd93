"""Have the OpenAI Agents SDK call a tool through a running server, whole and streamed.

Needs `openai-agents`. Exits with 1 unless the tool ran and its result is in the answer.

    python tests/bench/conformance/agent_call.py http://127.0.0.1:8000 MODEL
"""

import argparse
import asyncio
import sys

import agents
from openai import AsyncOpenAI

QUESTION = "What is the temperature in Oslo?"
asked = []


@agents.function_tool
def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    asked.append(city)
    return f"It is 17 degrees in {city}."


async def ask(agent, streamed):
    asked.clear()
    if streamed:
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, QUESTION)
    print(f"streamed={streamed}: the tool got {asked}; the answer is {result.final_output!r}")
    return asked == ["Oslo"] and "17" in result.final_output


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--tool-choice", default="required")
    parser.add_argument("--api", choices=["responses", "chat_completions"], default="responses")
    options = parser.parse_args()
    agents.set_tracing_disabled(True)  # or it uploads every run to OpenAI
    client = AsyncOpenAI(base_url=f"{options.url}/v1", api_key="none")
    agents.set_default_openai_client(client, use_for_tracing=False)
    agents.set_default_openai_api(options.api)
    agent = agents.Agent(
        name="Weather",
        instructions="Answer the user's question in one sentence.",
        model=agents.OpenAIProvider().get_model(options.model),
        model_settings=agents.ModelSettings(
            temperature=0, max_tokens=80, tool_choice=options.tool_choice
        ),
        tools=[get_temperature],
    )
    return [await ask(agent, streamed) for streamed in (False, True)]


if __name__ == "__main__":
    sys.exit(not all(asyncio.run(main())))
