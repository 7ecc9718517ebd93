"""Equipment that several test modules share."""
