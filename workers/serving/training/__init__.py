"""What a trainer asks of a worker: pauses, sleep and weight updates."""
