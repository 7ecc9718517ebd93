"""Runs the real dispatch, links, engines and tiers in one thread, in virtual time."""
