"""From the JSON schemas that clients send to those that llguidance can enforce."""
