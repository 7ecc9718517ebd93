"""Getting each request to a worker, and its answer back, whatever happens to that worker."""
