import os
import subprocess
import sys
from pathlib import Path


def test_the_site_with_third_party_packages():
    """In a process of its own, so that the other tests show that none of them is needed."""
    files = sorted(map(str, Path(__file__).parent.glob("check_*.py")))
    command = [sys.executable, "-m", "pytest", "-q", "--ds", "tests.stacks.settings", *files]
    environment = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stdout + run.stderr
