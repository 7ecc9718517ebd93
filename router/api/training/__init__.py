"""The routes that RL trainers use: control of a running server, and tokens in and out."""
