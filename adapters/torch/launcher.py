"""What torchrun tells the processes that it starts."""

import os
import zlib


def job_name() -> str | None:
    """Only torchrun's own variable counts, because a cluster's shells often have RANK and WORLD_SIZE set."""
    job = os.environ.get("TORCHELASTIC_RUN_ID")
    if not job:
        return None
    # Without a rendezvous, every job is called "none". Only the launcher's process id then tells jobs apart.
    launcher = os.getppid() if job == "none" else None
    launch = (job, os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT"), launcher)
    return f"torchrun-{zlib.crc32(repr(launch).encode()):08x}"


def restart_count() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
