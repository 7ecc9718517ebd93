"""Real routers' dispatch, links, hosts, engines and tiers, in one thread and in virtual time."""
