"""How messages travel to a worker: over a link between processes, or within one."""
