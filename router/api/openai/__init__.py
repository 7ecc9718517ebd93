"""OpenAI's protocol, with vLLM's additions to it: a file for each route."""
