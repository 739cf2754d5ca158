"""Prints the judges' scores. `scores` maps a row's label, which names a model and a dtype, to its `Score`."""


def _cells(mistakes, total, judges):
    counts = [sum(mistake.judge == judge for mistake in mistakes) for judge in judges]
    return [str(total), *(f"{count} ({count / max(total, 1):.2%})" for count in counts)]


def _print_row(cells):
    print("|", " | ".join(cells), "|")


def _print_scores(label, scores, judges):
    false_alarms = [mistake for score in scores for mistake in score.false_alarms]
    escapes = [mistake for score in scores for mistake in score.escapes]
    trial_count = sum(score.correct_trial_count for score in scores)
    fault_count = sum(len(score.faults) for score in scores)
    _print_row([label, *_cells(false_alarms, trial_count, judges), *_cells(escapes, fault_count, judges)])


def print_table(set_name, scores, judges, has_model_rows):
    """Print a Markdown table of false alarms and escapes."""
    header = [
        set_name,
        "Correct trials",
        *(f"False alarms, {judge}" for judge in judges),
        "Faults",
        *(f"Escapes, {judge}" for judge in judges),
    ]
    _print_row(header)
    _print_row(["---"] * len(header))
    if has_model_rows:
        for label, score in scores.items():
            _print_scores(label, [score], judges)
    _print_scores("total", scores.values(), judges)
    faulty_kernels = {fault for score in scores.values() for fault in score.faults}
    flaws = {flaw for _, flaw in faulty_kernels}
    print("\nA correct trial is one correct kernel on one case. A fault is one faulty kernel on one model and dtype.")
    print(f"{len(faulty_kernels)} faulty kernels count, with {len(flaws)} flaws. The kernels are model-labelled.\n")


def print_mistakes(scores):
    """Print a line for each false alarm and each escape."""
    for score in scores.values():
        for kind, mistakes in (("false alarm", score.false_alarms), ("escape", score.escapes)):
            for mistake in mistakes:
                one_line_reason = " ".join(mistake.reason.split())
                print(kind, mistake.judge, mistake.path, mistake.kernel, one_line_reason, sep=" | ")
