"""Reading what torchrun tells the processes that it starts.

This module loads as soon as capture is on, so it imports neither PyTorch nor NumPy.
"""

import os
import zlib


def job_name() -> str | None:
    """Return a name that all the ranks of this job share, or None if torchrun did not start this process."""
    # Only torchrun's own variable counts, because a cluster's shells often have RANK and WORLD_SIZE set.
    job = os.environ.get("TORCHELASTIC_RUN_ID")
    if not job:
        return None
    # Without a rendezvous, every job is called "none". Only the launcher's process id then tells jobs apart.
    launcher_pid = os.getppid() if job == "none" else None
    job_identity = (job, os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT"), launcher_pid)
    return f"torchrun-{zlib.crc32(repr(job_identity).encode()):08x}"


def restart_count() -> int:
    """Return how often torchrun has restarted the job."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
