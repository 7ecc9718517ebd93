"""Have the OpenAI Agents SDK take three turns with a tool, each by `previous_response_id`.

Needs `openai-agents`. Exits with 1 unless the tool ran in each turn, and 90% of every prompt after
the first was cached.

    python tests/bench/conformance/stored_turns.py http://127.0.0.1:8000 MODEL
"""

import os
import sys

import agents

# Instructions of about 700 tokens, as an application's may be.
RULES = " ".join(f"Rule {n}: report station {n} in one short sentence." for n in range(45))
asked = []


@agents.function_tool
def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    asked.append(city)
    return f"It is 17 degrees in {city}."


def main(url, model):
    os.environ |= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none"}
    agents.set_tracing_disabled(True)  # or it uploads every run to OpenAI
    settings = agents.ModelSettings(
        temperature=0, max_tokens=48, tool_choice="get_temperature", parallel_tool_calls=False
    )
    agent = agents.Agent(
        "Weather",
        instructions=RULES,
        model=f"openai/{model}",
        model_settings=settings,
        tools=[get_temperature],
    )
    previous, shares = None, []
    for city in "Oslo", "Lima", "Pune":
        result = agents.Runner.run_sync(
            agent, f"What is the temperature in {city}?", previous_response_id=previous
        )
        previous = result.last_response_id
        for response in result.raw_responses:
            usage = response.usage
            shares.append(usage.input_tokens_details.cached_tokens / usage.input_tokens)
            print(f"{city}: {usage.input_tokens} prompt tokens, {shares[-1]:.1%} cached")
    print(f"The tool got {asked}.")
    return len(asked) >= 3 and min(shares[1:]) >= 0.9


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
