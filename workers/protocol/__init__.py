"""What crosses the wire between routers and workers."""
