"""A worker's connections: the servers that routers link to, and those between peers."""
