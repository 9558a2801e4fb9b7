"""A job on two hosts. Each is a network namespace of the test's own, and a virtual cable is all that they can reach."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import launching
import numpy as np
import pytest
from paths import with_test_modules

import fjax
from fjax import optim, train

pytestmark = [pytest.mark.slow, pytest.mark.no_gpu]
OVER_TCP = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "cable"}
WIDTH, LAST_STEP = 20_000, 12


class Host:
    """Its namespace has no name, and so goes with its last process."""

    def __init__(self, address, stack):
        self.address, pipes = address, dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.keeper = stack.enter_context(subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], **pipes))
        if not self.keeper.stdout.readline():
            pytest.skip(f"there is no right to make a network namespace: {self.keeper.stderr.read().decode()}")
        self.namespace = os.readlink(f"/proc/{self.keeper.pid}/ns/net")
        assert self.namespace != os.readlink("/proc/self/ns/net")
        self.enter = ["nsenter", f"--net=/proc/{self.keeper.pid}/ns/net"]
        stack.callback(self.kill)

    def ip(self, command):
        done = subprocess.run([*self.enter, "ip", *command.split()], capture_output=True, text=True)
        if done.returncode:
            pytest.skip(f"`ip {command}` is refused: {done.stderr}")
        return done.stdout

    def processes(self):
        """Those that the test has started on it."""
        found = []
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with suppress(OSError):
                found += [int(link.parts[2])] * (os.readlink(link) == self.namespace)
        return [pid for pid in found if pid != self.keeper.pid]

    def kill(self):
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def bytes_received(self):
        table = subprocess.check_output([*self.enter, "cat", "/proc/net/dev"], text=True)
        return int(table.partition("cable:")[2].split()[0])


@pytest.fixture
def hosts():
    if sys.platform != "linux" or not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        pytest.skip("it needs Linux, with util-linux and iproute2")
    if "HYDRA" not in subprocess.run([launching.mpiexec(), "--version"], capture_output=True, text=True).stdout:
        pytest.skip("it needs MPICH's launcher")
    with ExitStack() as stack:
        first, second = Host("192.0.2.1", stack), Host("192.0.2.2", stack)
        first.ip(f"link add cable type veth peer name cable netns {second.keeper.pid}")
        for host in (first, second):
            for command in (f"address add {host.address}/30 dev cable", "link set cable up", "link set lo up"):
                host.ip(command)
        # The kernel takes up to a second to notice, and MPI fails on a link that is not yet running.
        wait_until(lambda: all("state UP" in host.ip("link show cable") for host in (first, second)))
        yield first, second


def launch(hosts, folder, *arguments):
    """On the first host, with a stand-in for `ssh`."""
    cases = "".join(f'{host.address}) shift; exec {" ".join(host.enter)} sh -c "$*";; ' for host in hosts)
    (shell := folder / "remote").write_text(f'#!/bin/sh\ncase "$1" in {cases} esac\nexit 1\n')
    shell.chmod(0o755)
    options = ["-launcher", "rsh", "-launcher-exec", shell, "-localhost", hosts[0].address, "-ppn", "1", "-n", "2"]
    job = [launching.mpiexec(), *options, "-hosts", ",".join(host.address for host in hosts), sys.executable]
    return subprocess.Popen(
        [*hosts[0].enter, *job, *launching.script(descend, str(folder), *arguments)],
        env={**with_test_modules(), **OVER_TCP, "FJAX_PLATFORM": "cpu", "PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def descend(folder, stalls):
    """Each step takes the weights a tenth of the way to the mean of the targets, which is 1.5."""

    def watch(progress):
        steps.append(progress.step)
        if stalls and progress.step == 7 and fjax.process_index() == 1:
            Path(folder, "stalled").touch()
            signal.pause()

    steps, targets = [], np.arange(4, dtype="float32")[:, None] * np.ones(WIDTH, "float32")
    step = lambda params, state, key, batch: (((batch[0] - params) ** 2).sum(1).mean() / 2, state, {})
    init = lambda key: (np.zeros(WIDTH, "float32"), {})
    options = {"batch_size": 4, "max_steps": LAST_STEP, "checkpoint_every": 5, "summary_every": None}
    result = train.run(init, step, optim.sgd(0.1), (targets,), logdir=Path(folder, "run"), hooks=[watch], **options)
    np.testing.assert_allclose(result.params, 1.5 * (1 - 0.9**LAST_STEP), rtol=1e-5)
    print(f"Rank {fjax.process_index()} took the steps from {steps[0]} to {steps[-1]}.")


def wait_until(condition):
    deadline = time.monotonic() + launching.PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert condition()


def test_a_job_fails_when_a_host_dies_and_a_relaunch_resumes(hosts, tmp_path):
    job = launch(hosts, tmp_path, True)
    is_saved = lambda: (tmp_path / "stalled").exists() and train.latest_step(tmp_path / "run") == 5
    wait_until(lambda: job.poll() is not None or is_saved())
    assert job.poll() is None, job.stdout.read()
    assert all(host.bytes_received() > 7 * 4 * WIDTH for host in hosts)
    hosts[1].kill()
    status, output = launching.finish(job)
    assert status != 0, output
    wait_until(lambda: not hosts[0].processes())

    status, output = launching.finish(launch(hosts, tmp_path, False))
    assert status == 0 and output.count(f"took the steps from 6 to {LAST_STEP}.") == 2, output
