"""Time optrace beside its peers, interleaved in one run, and print the ratios.

    python -m benchmarks.peers [ROW ...]

`make bench` installs the peers first. The exit status is 1 if a target is missed. To keep that within about ten
minutes, the rows whose names end in `_convnet` run only if they are named.
"""

import argparse
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from benchmarks.peers import calls, fingerprints, idle_steps, judging, layers, model, watching
from optrace.recording import summary

# Each function takes an empty folder, and yields the results for one or more lines of the table.
# The small calls come first: once a model has been recorded, each decorated call also looks for its module.
ROWS = {
    "off": calls.capture_off,
    "mode1": calls.mode_1,
    "floor": calls.floor,
    "mode3": calls.mode_3,
    "mode2": calls.mode_2,
    "large": calls.large_tensors,
    "model1": model.mode_1,
    "model2": model.mode_2,
    "compare": judging.compare,
    "replay": judging.replay,
    "stats": fingerprints.generating,
    "stats_convnet": fingerprints.training,
    "idle": idle_steps.generating,
    "idle_convnet": idle_steps.training,
    "modules": layers.generating,
    "watch": watching.generating,
    "watch_convnet": watching.training,
    "watch_memory": watching.memory,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=", ".join(ROWS))
    names = parser.parse_args().rows or [name for name in ROWS if not name.endswith("_convnet")]
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; the rows are {', '.join(ROWS)}")
    warnings.simplefilter("ignore")  # FlashInfer's logger warns that the rest of its package is missing
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| Work | optrace | Peer | Ratio | Target | Met |\n|---|---|---|---|---|---|")
    results = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            for result in ROWS[name](Path(folder)):
                print(result, flush=True)
                results.append(result)
    summary.cancel()
    sys.exit(0 if all(result.is_met for result in results) else 1)


if __name__ == "__main__":
    main()
