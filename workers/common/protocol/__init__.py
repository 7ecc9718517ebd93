"""The messages between routers and workers, and the hashes that name blocks in them."""
