"""The metrics, log lines and trace phases that a router records about requests."""
