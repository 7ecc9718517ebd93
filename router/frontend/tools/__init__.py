"""How models write calls and reasoning: described once, then prompted, parsed and constrained."""
