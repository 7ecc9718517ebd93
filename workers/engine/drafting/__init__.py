"""Speculation: where drafts come from, and how many are worth verifying."""
