"""Print how often each judge fails a correct kernel or passes a faulty one, on the values of pretrained models.

The first run downloads the models, records them and runs every kernel. Later runs only judge. After changing a kernel,
delete the `trials` folders in the cache.
"""

import argparse
from itertools import product
from pathlib import Path

import threadpoolctl
import torch

import optrace
from benchmarks.real_values import report
from benchmarks.real_values.judging import JUDGES, Scorer
from benchmarks.real_values.measuring import TrialCache
from benchmarks.real_values.models import MODEL_SETS, load_model_and_batch
from benchmarks.real_values.recording import record_sample

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_values", description=__doc__)
    parser.add_argument("cache", type=Path, help="the folder for recordings and kernel outputs")
    parser.add_argument("--sets", nargs="+", choices=MODEL_SETS, default=["development"])
    all_models = [model for models in MODEL_SETS.values() for model in models]
    parser.add_argument("--models", nargs="+", choices=all_models, default=all_models, help="only these of the sets")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--ops", default="all", help="a mask, such as 'aten.mm;attention*'")
    parser.add_argument("--kernels", default="*", help="a pattern for kernel names, such as 'tiles' or 'sums kept*'")
    parser.add_argument("--judges", nargs="+", choices=JUDGES, default=JUDGES)
    parser.add_argument("--list", action="store_true", help="also list each false alarm and each escape")
    parser.add_argument("--totals", action="store_true", help="print no row for each model and dtype")
    return parser.parse_args()


def score_model(options, model_name, dtype_name):
    folder = options.cache / model_name / dtype_name
    if not (folder / "cases").exists():
        record_sample(*load_model_and_batch(model_name), DTYPES[dtype_name], folder / "cases")
    try:
        cases = optrace.load(folder / "cases", ops=options.ops)
    except optrace.UsageError:  # This model has none of the chosen ops.
        cases = []
    return Scorer(TrialCache(folder / "trials"), options.judges, options.kernels).score(cases)


def main():
    options = parse_options()
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
    for set_name in options.sets:
        models = [model for model in MODEL_SETS[set_name] if model in options.models]
        scores = {
            f"{model} {dtype}": score_model(options, model, dtype) for model, dtype in product(models, options.dtypes)
        }
        report.print_table(set_name, scores, options.judges, has_model_rows=not options.totals)
        if options.list:
            report.print_mistakes(scores)


if __name__ == "__main__":
    main()
