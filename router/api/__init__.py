"""The front end over HTTP, as an ASGI application that knows nothing of Ray."""
