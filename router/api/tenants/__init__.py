"""API keys, the tenants that own them, and each tenant's rate limits and usage."""
