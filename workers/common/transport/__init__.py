"""The link between a router and a worker: its handshake, framing and encryption."""
