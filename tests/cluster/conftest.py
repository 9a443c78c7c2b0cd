import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from cluster.stack import Stack
from tests.helpers import CHECKOUT
from tests.servers import require


@pytest.fixture(scope="session")
def running_stack(tmp_path_factory):
    @contextmanager
    def running(*options):
        require("minio")
        # Several Ray nodes look for the machine's outside address.
        assert not Path("/proc/net/route").read_text().splitlines()[1:], (
            "Run this through make, which cuts off the network."
        )
        folder = tmp_path_factory.mktemp("stack")
        command = [sys.executable, CHECKOUT / "cluster/stack.py", "--folder", folder]
        subprocess.run([*command, "start", "--cpus", "1", *options], check=True)
        try:
            yield Stack(folder)
        finally:
            subprocess.run([*command, "stop"], check=True)
        assert not any(map((stack := Stack(folder)).process, stack.state["processes"]))

    return running
