"""An Ethernet bridge in user space, which delays, loses and blocks frames. It needs no netem.

It makes the TAP devices port0, port1 and so on. The last byte of a port's MAC address must be its
number. Each line of standard input is a new state, in JSON. Port 0 is the client, whose frames
are never delayed or lost at random.
"""

import fcntl
import json
import os
import struct
import sys
from collections import deque
from contextlib import suppress
from random import Random
from select import select
from time import monotonic

TUNSETIFF = 0x400454CA
IFF_TAP = 0x0002
IFF_NO_PI = 0x1000
IPV6 = b"\x86\xdd"


def open_port(number):
    port = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(port, TUNSETIFF, struct.pack("16sH22x", b"port%d" % number, IFF_TAP | IFF_NO_PI))
    return port


def deliver(port, frame):
    with suppress(OSError):  # the interface is not up yet
        os.write(port, frame)


def main(count):
    ports = [open_port(number) for number in range(count)]
    rng = Random(0)
    state = {"delay_s": 0, "loss": 0, "cut": []}
    delayed = deque()  # (when it is due, the port, the frame)
    while True:
        timeout_s = max(0, delayed[0][0] - monotonic()) if delayed else None
        for readable in select([*ports, sys.stdin], [], [], timeout_s)[0]:
            if readable is sys.stdin:
                if not (line := sys.stdin.readline()):
                    return
                state = json.loads(line)
                print("set", flush=True)
                continue
            frame = os.read(readable, 1 << 16)
            sender = ports.index(readable)
            is_broadcast = frame[0] & 1
            for receiver in range(count) if is_broadcast else [frame[5]]:
                if receiver == sender or frame[12:14] == IPV6 or [sender, receiver] in state["cut"]:
                    continue
                if not (sender and receiver):
                    deliver(ports[receiver], frame)
                elif rng.random() >= state["loss"]:
                    delayed.append((monotonic() + state["delay_s"], ports[receiver], frame))
        while delayed and delayed[0][0] <= monotonic():
            deliver(*delayed.popleft()[1:])


if __name__ == "__main__":
    main(int(sys.argv[1]))
