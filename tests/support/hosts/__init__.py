"""A Ray cluster of three hosts on this machine, with a network that can be slow, lossy or cut.

Each host has its own network namespace, address, Ray node, /dev/shm and folder. A script that uses
them must run under `ISOLATED`. It is then a fourth host, the client, and no host has a route to
anywhere but the other three. Nothing has a name outside those namespaces, and all ends with the
script. Making them needs root and iproute2.
"""

import json
import shlex
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from prefixserve.deploy.cli.startup.isolation import LEAN_RAY, isolated_environment
from support.cluster import Process, wait_for

_OWN_PROCESSES = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED = [*_OWN_PROCESSES, "--net"]
CLIENT, HEAD, FIRST, SECOND = range(4)
HOSTS = HEAD, FIRST, SECOND
_HERE = Path(__file__).parent


def address(host):
    return f"10.77.0.{10 + host}"


@cache
def why_not_possible():
    """The reason why this process cannot make hosts, or None if it can."""
    try:
        trial = [*ISOLATED, "ip", "tuntap", "add", "dev", "trial", "mode", "tap"]
        made = subprocess.run(trial, capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return (made.stderr.strip() or "unshare failed") if made.returncode else None


def run_isolated():
    """Run this script again under `ISOLATED`, and exit, unless this is that run."""
    if sys.argv[-1] == "--isolated":
        sys.argv.pop()
    elif reason := why_not_possible():
        sys.exit(f"Network namespaces cannot be made: {reason}")
    else:  # The shell is the namespace's first process, and so has to reap its orphans.
        command = shlex.join([sys.executable, *sys.argv, "--isolated"])
        sys.exit(subprocess.call([*ISOLATED, "sh", "-c", f"{command}; exit $?"]))


class Network:
    """The hosts and their bridge. `own_folder` is another folder on each host."""

    def __enter__(self):
        devices = [line.split(":")[0].strip() for line in Path("/proc/net/dev").open()][2:]
        routes = subprocess.check_output(["ip", "route"])
        assert "eth0" not in devices and not routes, "call run_isolated first"
        self._temporary = tempfile.TemporaryDirectory(prefix="ps-", ignore_cleanup_errors=True)
        self.folder = Path(self._temporary.name)
        self.own_folder = self.folder / "own"
        self.own_folder.mkdir()
        self._state = {"delay_s": 0, "loss": 0, "cut": []}
        self._processes = []
        command = [sys.executable, str(_HERE / "bridge.py"), str(len(HOSTS) + 1)]
        self._bridge = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.set()
        self._holders = {host: self._make_host(host) for host in HOSTS}
        subprocess.check_call(["sh", "-ec", _configure(CLIENT)])
        return self

    def __exit__(self, failure, *_):
        self._bridge.communicate()  # It ends first, as its ports vanish with the hosts.
        for process in reversed(self._processes):
            if failure:
                print(process.output()[-6000:], file=sys.stderr)
            process.kill()
        self._temporary.cleanup()

    def set(self, **state):
        """Change `delay_s` (one way), `loss` (a share of the frames) or `cut`, between the hosts.

        `cut` lists the (sender, receiver) pairs whose frames vanish.
        """
        self._state |= state
        print(json.dumps(self._state), file=self._bridge.stdin, flush=True)
        assert self._bridge.stdout.readline() == "set\n"

    def isolate(self, *hosts):
        """Cut these hosts off from all others, in both directions."""
        pairs = [(host, other) for host in hosts for other in (CLIENT, *HOSTS)]
        self.set(cut=pairs + [pair[::-1] for pair in pairs])

    def heal(self):
        self.set(cut=[])

    def prefix(self, host):
        """The start of a command that runs on a host."""
        return ["nsenter", f"--target={self._holders[host]}", "--net", "--mount", "--wd=/"]

    def folder_of(self, host):
        """Where a host's `own_folder` really is."""
        return self.folder / str(host)

    def start(self, name, command, env=None):
        self._processes.append(Process(command, self.folder / f"{name}.log", env))
        return self._processes[-1]

    def _make_host(self, host):
        self.folder_of(host).mkdir()
        mounts = (
            f"mount --bind {self.folder_of(host)} {self.own_folder}; mount -t tmpfs shm /dev/shm"
        )
        script = f"{mounts}; echo made; exec sleep infinity"
        holder = self.start(f"host{host}", ["unshare", "--net", "--mount", "sh", "-ec", script])
        wait_for(lambda: "made" in holder.output())
        pid = str(holder.popen.pid)
        subprocess.check_call(["ip", "link", "set", f"port{host}", "netns", pid])
        subprocess.check_call(
            ["nsenter", f"--target={pid}", "--net", "sh", "-ec", _configure(host)]
        )
        return pid


def _configure(host):
    """The commands that bring up a host's one interface. The bridge reads its MAC address."""
    return (
        f"ip link set lo up; ip link set port{host} address 02:00:00:00:00:0{host} mtu 9000;"
        f"ip address add {address(host)}/24 dev port{host}; ip link set port{host} up"
    )


class RayHosts(Network):
    """Ray on every host. The head has no CPUs, so the workers run on the two others."""

    def serve(self, config, cpus=1, env=None):
        """Start the nodes, and deploy a Serve config."""
        self._cpus = cpus
        self._env = LEAN_RAY | isolated_environment(self.folder) | (env or {})
        self._env["RAY_TMPDIR"] = str(self.own_folder)
        (self.folder / "config.json").write_text(json.dumps(config))
        self._nodes = {}
        for host in HOSTS:
            self.boot(host)

    def boot(self, host):
        """Start a host's node. As Kubernetes would, start it again whenever it exits."""
        node = [sys.executable, str(_HERE / "node.py"), address(host), address(HEAD)]
        node += ["0", str(self.folder / "config.json")] if host == HEAD else [str(self._cpus)]
        once = shlex.join([*_OWN_PROCESSES, "sh", "-c", f"{shlex.join(node)}; exit"])
        script = once if host == HEAD else f"while true; do {once}; sleep 1; done"
        command = [*self.prefix(host), "sh", "-c", script]
        self._nodes[host] = self.start(f"node{host}-{len(self._processes)}", command, self._env)

    def power_off(self, host):
        """End all of a host's processes, with no packet to say so. It stays cut off."""
        self.isolate(host)
        self._nodes[host].kill()

    def host_of(self, worker):
        """The host of an entry of `/workers`."""
        [host] = [host for host, node in self._nodes.items() if worker["node"] in node.output()]
        return host

    def check_head(self):
        assert self._nodes[HEAD].popen.poll() is None, "the head node has exited"
