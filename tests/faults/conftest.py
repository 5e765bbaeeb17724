import os
import shutil
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def scratch():
    """An empty folder, in memory where that is possible: thousands of saves need no disk."""
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    path = Path(tempfile.mkdtemp(prefix="slabio-test-", dir=memory))
    yield path
    shutil.rmtree(path)
