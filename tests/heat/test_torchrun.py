"""Process groups and DTensors, under real torchrun with Gloo on the loopback interface."""

import os
import socket
import sys

import pytest

import slabio
from tests.heat.support import torch  # noqa: F401 (it skips the tests without PyTorch)
from tests.support import ROOT


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_job_under_torchrun(mpi, tmp_path, ranks):
    if slabio.world().size > 1:
        pytest.skip("this starts its own processes")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT), *sys.path]),
    }
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = ROOT / "tests/heat/under_torchrun.py"
    result = mpi(0, *launch, *address, script, env=env, cwd=tmp_path, timeout=240)
    assert result.stdout.count("passed") == ranks
