"""Settings, and the Serve config files that ship with the package."""
