"""Jobs in OpenAI's batch format."""
