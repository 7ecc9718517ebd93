"""Chooses a worker for each request and speaks OpenAI's API."""
