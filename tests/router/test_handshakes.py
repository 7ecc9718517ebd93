import asyncio
from types import SimpleNamespace

from ray.exceptions import RayTaskError
from ray.serve.exceptions import RayServeException

from prefixserve.router import cluster


def test_a_worker_that_cannot_introduce_itself_is_named_as_one_of_protocol_1(monkeypatch):
    cause = RayServeException("Tried to call a method 'introduce' that does not exist.")
    trace = f"Traceback (most recent call last):\n{cause!r}"
    old = RayTaskError("call", trace, cause, "ray::call", 41, "127.0.0.1").as_instanceof_cause()
    answers = [(2, "new", b"address"), old, TimeoutError()]
    monkeypatch.setattr(cluster, "_broadcast", lambda *_: asyncio.sleep(0, answers))
    found = asyncio.run(cluster.handshakes(SimpleNamespace(deployment_name="worker-0-m")))
    assert found == [answers[0], (1, "worker-0-m pid=41 ip=127.0.0.1", b"")]
