"""Edits a conversation before it is rendered: notes for attachments, hints, and truncation."""
