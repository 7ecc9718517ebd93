"""Replays a trace in virtual time through the real balancer, scheduler and block pool."""
