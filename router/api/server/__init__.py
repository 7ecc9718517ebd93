"""The HTTP server itself: the listener, the middleware, and request and response bodies."""
