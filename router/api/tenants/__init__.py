"""Whose a key is, and how much its tenant may use and has used."""
