"""Writing from two hosts: network namespaces with names of their own.

They are joined by a virtual cable and by nothing else, and MPI runs over TCP between them.
"""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from tests.engine.collective.test_stripes import SCRIPT, assert_few_writers
from tests.support import SOAK, launcher
from tests.test_examples import CHECKPOINTS, assert_same_runs

pytestmark = pytest.mark.skipif(not SOAK, reason="too long for `make test`; SLABIO_SOAK=1 runs it")
ADDRESSES = "192.0.2.1", "192.0.2.2"


@pytest.fixture
def hosts():
    """The names of two namespaces."""

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True, timeout=30)

    names, made = [f"slabio-{os.getpid()}-{n}" for n in (1, 2)], []
    try:
        try:
            for name in names:
                ip("netns", "add", name)
                made.append(name)
            ip(
                "-n",
                names[0],
                *["link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns"],
                names[1],
            )
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", b"there is no `ip`").decode().strip()
            pytest.skip(f"network namespaces cannot be made and joined here: {reason}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", name, "link", "set", device, "up")
        time.sleep(1.5)  # Until the kernel reports the carrier.
        yield names
    finally:
        for name in made:
            ip("netns", "delete", name)


@pytest.fixture
def run(tmp_path, hosts):
    """Run Python on ranks that are dealt out to the two hosts in turn; return what it prints."""
    if b"HYDRA" not in subprocess.run([launcher(), "--version"], capture_output=True).stdout:
        pytest.skip("this needs MPICH's launcher")
    # It stands in for ssh: its arguments are an option, a host and a command line.
    (enter := tmp_path / "enter").write_text(
        "#!/bin/sh\nhost=$2\nshift 2\n"
        'exec ip netns exec "$host" unshare --uts sh -c "hostname $host; exec $*"\n'
    )
    enter.chmod(0o755)
    command = ["ip", "netns", "exec", hosts[0], launcher(), "-launcher", "ssh"]
    command += ["-launcher-exec", enter, "-localhost", ADDRESSES[0], "-hosts", ",".join(hosts)]
    env = os.environ | {"FI_PROVIDER": "tcp", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "eth0"}

    def run(ranks, *arguments):
        words = [shutil.which("timeout"), "120", *command, "-n", str(ranks), sys.executable]
        done = subprocess.run([*words, *arguments], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_two_writers_of_each_host_own_the_stripes(run, tmp_path):
    report = json.loads(run(6, SCRIPT, tmp_path))
    print(report)
    assert report.pop("hosts") == 2
    assert_few_writers(report, [0, 1, 2, 3])


def test_the_solver_restarts_across_two_hosts(mpi, tmp_path, hosts, run):
    # One string, so that the ranks' words are not interleaved.
    survey = "import slabio, socket as s; print(f'{s.gethostname()} {slabio.world()._team.hosts} ')"
    assert set(run(2, "-c", survey).split()) == {*hosts, "2"}
    run(4, CHECKPOINTS, tmp_path / "apart.nc", "--every=5", "--steps=40")
    assert "step 40" in run(3, CHECKPOINTS, tmp_path / "apart.nc", "--every=5", "--steps=100")
    mpi(0, CHECKPOINTS, tmp_path / "alone.nc", "--every=5", "--steps=100")
    assert_same_runs(tmp_path / "apart.nc", tmp_path / "alone.nc")
