# One address for each server: any router's page covers all of that server's routers and workers.
- targets: ["127.0.0.1:8000"]
