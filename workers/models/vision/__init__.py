"""Vision towers, which turn images into rows for a decoder."""
