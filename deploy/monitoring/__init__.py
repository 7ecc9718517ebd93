"""Grafana dashboards, alert rules and a Prometheus config for a prefixserve server."""
