"""The environment variables that keep Ray to this machine. Ray reads many of them on import."""

import secrets
from pathlib import Path

# Ray's housekeeping shares the cores with the kernels, whose threads all wait for the slowest.
LEAN_RAY = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "2000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_worker_niceness": "0",  # for Serve's controller, which replaces failed workers
    "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": "prefixserve.deploy.control_loop:hurry",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a thread that outlives this Ray would start another
}


def isolated_environment(home: Path) -> dict[str, str]:
    """Return the variables for a private Ray. `home` is an empty folder that replaces $HOME."""
    # Without this file in its home, Ray asks the metadata addresses of three clouds where it is.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds loopback, and seeks no outside address
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
