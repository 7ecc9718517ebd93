"""The routes for operators: administration, probes and the home page."""
