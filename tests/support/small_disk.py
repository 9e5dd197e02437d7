import shlex
import subprocess

import pytest

from middleware.testing.launcher import find_launcher


def mount_a_small_disk(folder, monkeypatch):
    """Jobs that start in `folder` find a file system of 1 MiB at `disk`."""
    (folder / "disk").mkdir()
    mounted = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs disk && exec "$@"', "sh"]
    try:
        subprocess.run([*mounted, "true"], cwd=folder, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("mounting a small file system needs the privilege to make a mount namespace")
    monkeypatch.setenv("MIDDLEWARE_MPIEXEC", shlex.join([*mounted, *find_launcher()]))
