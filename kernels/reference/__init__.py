"""Plain torch versions of every operation: the oracle for the other back ends."""
