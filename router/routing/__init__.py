"""Which worker should take a request. Pure and synchronous: nothing here waits or does I/O."""
