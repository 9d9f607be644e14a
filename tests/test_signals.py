"""A recorded script gets each signal once, whoever sends it and to whom."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from nanhunt.record.signals import Arrival, Sightings
from tests.support import environment

# Blocked signals are taken one by one, and each is reported before the next is sent.
HEARS = """
import signal
both = [signal.SIGTERM, signal.SIGUSR1]
signal.pthread_sigmask(signal.SIG_BLOCK, both)
print("ready", flush=True)
while True:
    print(signal.Signals(signal.sigwait(both)).name, flush=True)
"""


def to_each_process(pid, number):
    """As Slurm and systemd do."""
    for each in (pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
        os.kill(int(each), number)


@pytest.mark.parametrize("send", [os.kill, os.killpg, to_each_process])
def test_a_signal_arrives_once(tmp_path, send):
    words = ["nanhunt", "record", "--", "python", "-c", HEARS]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(words, cwd=tmp_path, env=environment(), **options) as job:
        try:
            assert job.stdout.readline() == "ready\n"
            for _ in range(3):
                send(job.pid, signal.SIGTERM)
                assert job.stdout.readline() == "SIGTERM\n"
                # nanhunt handles its signals in order, so a second SIGTERM would come before this.
                with pytest.raises(subprocess.TimeoutExpired):
                    job.wait(0.1)
                os.kill(job.pid, signal.SIGUSR1)
                assert job.stdout.readline() == "SIGUSR1\n"
        finally:
            os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("witnessed", "own", "passed_on"),
    [
        ([100.0], [100.0, 100.3], [100.3]),
        ([100.001], [100.0, 100.001], []),
        ([100.0], [100.9], []),
        ([100.0], [160.0], [160.0]),
    ],
    ids=["group, then alone", "as timeout sends it", "nanhunt woke late", "long ago"],
)
def test_which_signals_the_witness_accounts_for(witnessed, own, passed_on):
    sightings = Sightings()
    sightings.unmatched = [Arrival(signal.SIGUSR1, 100.0)]
    sightings.unmatched += [Arrival(signal.SIGTERM, time) for time in witnessed]
    assert [t for t in own if not sightings.account_for(Arrival(signal.SIGTERM, t))] == passed_on
