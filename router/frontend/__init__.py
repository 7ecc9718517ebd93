"""From a conversation to a request, and from outputs to typed events. No HTTP and no Ray."""
