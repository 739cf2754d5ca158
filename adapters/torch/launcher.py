"""Reading the environment variables that torchrun, PyTorch's launcher, gives the processes of a distributed job.

This module loads as soon as optrace starts to record, so it imports neither PyTorch nor NumPy.
"""

import os
import zlib


def job_name() -> str | None:
    """Return a name that all the ranks of this job share, or None if torchrun did not start this process."""
    # Only torchrun's own variable counts, because a cluster's shells often have RANK and WORLD_SIZE set.
    job = os.environ.get("TORCHELASTIC_RUN_ID")
    if not job:
        return None
    job_identity = [job, os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")]
    # GROUP_WORLD_SIZE is the number of machines. With one machine, all ranks share a launcher, so its id can be used.
    if os.environ.get("GROUP_WORLD_SIZE", "1") == "1":
        job_identity.append(launcher_id())
    return f"torchrun-{_short_hash(job_identity)}"


def launcher_id() -> str:
    """Return a name for the torchrun process that started this machine's ranks. Another launch has another name."""
    # torchrun makes a folder with a random name, and gives each rank the file FOLDER/attempt_N/RANK/error.json.
    # That name is better than the parent's process id, since a rank may run under a shell, and containers reuse ids.
    log_folder, _, _ = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")
    return _short_hash(log_folder or os.getppid())


def world_size() -> int:
    """Return how many ranks the job has, on all machines together."""
    return int(os.environ.get("WORLD_SIZE", 1))


def restart_count() -> int:
    """Return how often torchrun has restarted the job."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def _short_hash(value: object) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"
