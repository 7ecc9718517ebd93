"""vLLM as a peer: its server, from an environment of its own."""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support.cluster import Endpoint, Process, free_port, wait_for


def add_vllm_arguments(parser):
    parser.add_argument("--vllm-python", help="the interpreter of vLLM's environment")
    parser.add_argument("--vllm-env", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--vllm-flag", action="append", default=[])


def vllm_environment(args):
    """vLLM's own tuning, such as LD_PRELOAD, is given with --vllm-env."""
    env = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    env["VLLM_CPU_OMP_THREADS_BIND"] = ",".join(map(str, os.sched_getaffinity(0)))
    return env | dict(each.split("=", 1) for each in args.vllm_env)


@contextmanager
def vllm_server(args, *flags):
    server = Endpoint(free_port())
    command = [args.vllm_python, "-m", "vllm.entrypoints.openai.api_server", "--model", args.model]
    command += ["--host", "127.0.0.1", "--port", str(server.port), "--max-model-len", "1024"]
    command += ["--max-num-seqs", "256", *flags, *args.vllm_flag]
    with tempfile.TemporaryDirectory() as folder:
        process = Process(command, Path(folder, "log"), vllm_environment(args))
        server.process = process

        def has_started():
            assert process.popen.poll() is None, process.output()
            return "Application startup complete" in process.output()

        try:
            wait_for(has_started, 600)
            yield server
        except BaseException:
            print(process.output(), file=sys.stderr)
            raise
        finally:
            process.kill()
