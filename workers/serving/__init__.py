"""A worker as a service: its Serve replica, its rank processes and its end of the links."""
