"""How messages travel between a router and a worker."""
