"""A group of ranks lives and dies whole."""

import os
import signal
import socket
from contextlib import closing
from threading import Timer

import psutil
import pytest

from prefixserve.workers.common.protocol.messages import Cancel
from prefixserve.workers.engine.loop import EngineLoop
from prefixserve.workers.models.checkpoint import ModelError
from prefixserve.workers.parallel.group import Leader, RankLost
from support.checkpoints import edited
from support.cluster import wait_for
from support.engines import answer
from support.ranks import (
    ForkingLauncher,
    ReportProcesses,
    engine_on,
    follow_in,
    follow_with_test_commands,
    is_gone,
)


def followers_of(launcher):
    return [psutil.Process(each.pid) for each in launcher.processes]


@pytest.mark.parametrize(
    ("size", "machine", "number", "cause"),
    [
        (4, "local", signal.SIGKILL, "Rank 1 of 4 has died"),
        (2, "local", signal.SIGSTOP, "Rank 1 of 2 has been silent for 2 s"),
        (2, "another", signal.SIGSTOP, "Rank 1 of 2 has been silent for 2 s"),
    ],
)
def test_a_rank_lost_in_a_step_fails_the_engine_and_leaves_no_process(
    size, machine, number, cause, tiny_model
):
    launcher = ForkingLauncher(machine, hang_timeout_s=2 if number == signal.SIGSTOP else 60)
    with closing(Leader(size, launcher)) as leader:
        engine, followers = engine_on(leader, tiny_model), followers_of(launcher)
        followers[0].suspend()  # so that the step is waiting for it
        Timer(0.2, followers[0].send_signal, [number]).start()
        with pytest.raises(RankLost, match=cause):
            answer(engine, [5, 6, 7])
        wait_for(lambda: all(map(is_gone, followers)))


def test_one_command_class_reaches_the_engine_and_every_rank(tiny_model):
    launcher = ForkingLauncher(life=follow_with_test_commands)
    with closing(Leader(2, launcher)) as leader:
        loop = EngineLoop(engine_on(leader, tiny_model), lambda outputs: None)
        loop.start()
        process_ids = loop.execute(ReportProcesses()).result(timeout=60)
        assert process_ids == [os.getpid(), launcher.processes[0].pid]
        loop.stop()

        with pytest.raises(RankLost, match="Rank 1 of 2 has failed: Invalid value 'Cancel'"):
            leader.send(Cancel("a command that no rank knows"))  # Either call may see the loss.
            leader.gather(None, None)


def test_followers_end_themselves_when_their_leader_hangs_up():
    launcher = ForkingLauncher()
    with closing(Leader(3, launcher)) as leader:
        followers, leader._processes = followers_of(launcher), []  # as if it had been killed
    wait_for(lambda: all(map(is_gone, followers)))


@pytest.mark.parametrize(
    ("differs", "error", "message"),
    [(False, RankLost, "Rank 1 of 2 has failed: .*model"), (True, ModelError, "rank 1 has the mo")],
    ids=["missing", "different"],
)
def test_a_rank_without_the_leaders_files_stops_the_start(
    differs, error, message, tiny_model, tmp_path, monkeypatch
):
    here, there = tmp_path / "here", tmp_path / "there"
    edited(tiny_model, here / "a" / "b" / "model")
    there.mkdir()
    if differs:
        edited(tiny_model, there / "a" / "b" / "model", rms_norm_eps=1e-3)
    monkeypatch.chdir(here)
    launcher = ForkingLauncher(life=follow_in(there))
    with closing(Leader(2, launcher)) as leader, pytest.raises(error, match=message):
        engine_on(leader, "./a/b/model")


def test_a_connection_without_a_ranks_secret_does_not_join():
    class Visited(ForkingLauncher):
        def start(self, join_info):
            self.visitor = socket.create_connection(join_info.address)
            self.visitor.sendall(bytes(len(join_info.secret)))
            return super().start(join_info)

    launcher = Visited()
    with closing(Leader(2, launcher)) as leader, launcher.visitor:
        assert launcher.visitor.recv(1) == b"" and leader.placement.local_size == 2
