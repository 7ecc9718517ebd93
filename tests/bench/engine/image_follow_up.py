"""Time to the first token of a question about an image, and of later ones, over HTTP.

Usage: image_follow_up.py [PICTURE]. By default matplotlib's sample portrait, 512 x 600.
"""

import os
import sys
import time
from pathlib import Path

from matplotlib.cbook import get_sample_data

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import Figure, print_table
from support.cluster import Server
from support.images import REAL_VISION_MODEL, turn

ROUNDS = 3


def ask(client, messages, salt):
    """Seconds to the first token, and the answer."""
    started, arrivals, text = time.perf_counter(), [], ""
    for chunk in client.chat.completions.create(
        model=REAL_VISION_MODEL,
        messages=messages,
        max_tokens=24,
        temperature=0,
        stream=True,
        extra_body={"cache_salt": salt},
    ):
        arrivals.append(time.perf_counter())
        text += chunk.choices[0].delta.content or ""
    return arrivals[0] - started, text


def converse(client, picture, detail):
    salt = os.urandom(8).hex()  # so that each round starts cold
    opening = turn(picture, "Describe this picture.", detail=detail)
    first_s, answer = ask(client, [opening], salt)
    later = [opening, turn(answer.strip(), role="assistant"), turn("What is in the background?")]
    follow_up_s, _ = ask(client, later, salt)
    new_chat_s, _ = ask(client, [turn(picture, "Which colours stand out?", detail=detail)], salt)
    return first_s, follow_up_s, new_chat_s


def main(path=None):
    picture = Path(path or get_sample_data("grace_hopper.jpg", asfileobj=False)).read_bytes()
    rows = []
    with Server({"models": [{"model": REAL_VISION_MODEL}]}) as server:
        converse(server.client, picture, "low")
        for detail in ("auto", "low"):
            rounds = [converse(server.client, picture, detail) for _ in range(ROUNDS)]
            first, follow_up, new_chat = map(Figure, zip(*rounds, strict=True))
            sooner = first / follow_up
            times = (f"{each:.3f}" for each in (first, follow_up, new_chat))
            rows.append([detail, *times, sooner])
    print_table(["Detail", "First, s", "Follow-up, s", "New chat, s", "Sooner"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
