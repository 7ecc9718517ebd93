"""Carries activations from each rank of a pipeline stage to the same rank of the next stage.

A link is a TCP connection like a follower's own, with a secret and with TLS where that is set up.
Each end has a thread, so no stage waits for the network while it has a step to compute.
"""

import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from threading import Thread

import torch
from torch import Tensor

from ..common.transport.link import LENGTH_BYTES
from .channel import SECRET_BYTES, Channel, accept, listen
from .group import RankGroup

_CONNECT_TIMEOUT_S = 120

_Invitation = tuple[str, int, bytes]  # a listener's host and port, and the secret that it awaits


class StageLinks:
    """One rank's links to the stages before and after its own. All ranks create them together."""

    def __init__(self, group: RankGroup, stage_ranks: int, device: torch.device) -> None:
        self._group = group
        self._stage_ranks = stage_ranks
        self._device = device
        self._arrived = SimpleQueue[Tensor]()
        self._sender = ThreadPoolExecutor(1, "next-stage")
        previous, self._next = self._connect()
        if previous:
            Thread(target=self._read, args=(previous,), name="previous-stage", daemon=True).start()

    def send(self, activations: Tensor) -> None:
        """Have a contiguous tensor sent to the next stage, once the device has computed it."""
        on_gpu = activations.is_cuda
        framed = torch.empty(
            LENGTH_BYTES + activations.nbytes, dtype=torch.uint8, pin_memory=on_gpu
        )
        framed.numpy().data[:LENGTH_BYTES] = activations.nbytes.to_bytes(LENGTH_BYTES)
        framed[LENGTH_BYTES:].copy_(activations.view(-1).view(torch.uint8), non_blocking=True)
        copied = torch.cuda.current_stream(self._device).record_event() if on_gpu else None
        self._sender.submit(self._write, framed, copied)

    def receive(self, out: Tensor) -> None:
        """Wait for the previous stage's next tensor, and copy it to `out`, which has its shape."""
        out.copy_(self._arrived.get().view(out.dtype).view(out.shape), non_blocking=True)

    def close(self) -> None:
        """End the link to the next stage, and any wait for it."""
        if self._next:
            with self._next.socket as connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _connect(self) -> tuple[Channel | None, Channel | None]:
        group = self._group
        previous = following = None
        with ExitStack() as stack:
            listener = own = None
            secret = secrets.token_bytes(SECRET_BYTES)
            if group.index >= self._stage_ranks:
                listener = stack.enter_context(listen(group.host))
                listener.settimeout(_CONNECT_TIMEOUT_S)
                own = group.host, listener.getsockname()[1], secret
            invitations = group.all_gather(own, _Invitation | None)
            while listener and not previous:
                if accepted := accept(listener, [secret]):
                    previous, _ = accepted
                    previous.socket.settimeout(None)
        for invitation in invitations[group.index + self._stage_ranks :][:1]:
            assert invitation
            connection = socket.create_connection(invitation[:2], _CONNECT_TIMEOUT_S)
            following = Channel(connection, server=False)
            following.send(invitation[2])
            connection.settimeout(None)
        return previous, following

    def _write(self, framed: Tensor, copied: torch.cuda.Event | None) -> None:
        assert self._next
        try:
            if copied:
                copied.synchronize()
            self._next.send(framed.numpy().data)
        except Exception as error:
            self._fail(self._group.index + self._stage_ranks, error)

    def _read(self, channel: Channel) -> None:
        try:
            while True:
                data = torch.frombuffer(channel.read_frame(), dtype=torch.uint8)
                self._arrived.put(data.pin_memory() if self._device.type == "cuda" else data)
        except Exception as error:
            self._fail(self._group.index - self._stage_ranks, error)

    def _fail(self, other_rank: int, error: Exception) -> None:
        with suppress(OSError):  # The leader may be what has gone.
            self._group.fail(
                ConnectionError(f"it lost its link with rank {other_rank} ({error!r})")
            )
