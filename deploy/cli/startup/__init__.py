"""The steps of `prefixserve serve`: check the models, start Ray, and report what is served."""
