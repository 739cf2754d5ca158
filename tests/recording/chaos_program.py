"""A program that is hit by signals, forks, threads and disk errors at random moments. Its argument is a seed.

It prints JSON. `outcomes` and `lost_timeouts` do not depend on those moments, and so must not depend on capture.
The number of op calls that it made lies between `finished_calls` and `finished_calls + timeouts`.
"""

import json
import os
import random
import resource
import signal
import sys
import threading
import time

import numpy as np
import numpy.random  # imported now, since the program will at times have no file descriptors

import optrace

STEPS = 120
THREADS = 2
CHILD_STEPS = 5
TIMEOUT_CLASSES = (TimeoutError, FileNotFoundError, KeyError, RuntimeError, KeyboardInterrupt, SystemExit)

seed = int(sys.argv[1])
chance = random.Random(seed)
has_timeouts = seed % 2 == 0
raised_timeouts = []
caught_timeouts = []
finished_calls = []  # how many each thread and child made
normal_limits = {kind: resource.getrlimit(kind) for kind in (resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE)}
is_interruptible = False
is_over = False


@optrace.op
def scale(x, factor):
    if factor % 7 == 0:
        raise OSError(f"the program's own error {factor}")
    return x * factor


def run_step(number):
    """Return what one call returns or raises."""
    x = np.random.default_rng([seed, number]).random(1 + number % 3 * 400)
    try:
        return float(scale(x, number % 20).sum())
    except OSError as error:
        if error in raised_timeouts:
            raise
        return str(error)


def on_alarm(*_):
    global is_interruptible
    if is_interruptible and has_timeouts:
        is_interruptible = False
        raised_timeouts.append(chance.choice(TIMEOUT_CLASSES)())
        raise raised_timeouts[-1]


def run_step_despite_timeouts(number):
    global is_interruptible
    while True:
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.00001, 0.003))
            is_interruptible = True
            outcome = run_step(number)
            is_interruptible = False
            return outcome
        except TIMEOUT_CLASSES as error:
            caught_timeouts.append(error)


def run_steps_in_child(first):
    """Return an exit status that depends on the outcomes of a forked child's steps."""
    pid = os.fork()
    if pid == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)  # a child that hangs is ended
        results = [run_step(first + offset) for offset in range(CHILD_STEPS - 1)]
        for kind, limits in normal_limits.items():  # a fault that the child inherited ends before its last call
            resource.setrlimit(kind, limits)
        results.append(run_step(first))
        os._exit(sum(str(results).encode()) % 100)
    finished_calls.append(CHILD_STEPS)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def work(name, run):
    options = random.Random(f"{seed} {name}")
    for _ in range(STEPS):
        number = options.randrange(1000)
        if options.random() < 0.03:
            outcomes[name].append(run_steps_in_child(number))
        outcomes[name].append(run(number))
    finished_calls.append(STEPS)


def break_disk_at_times():
    """Make writes fail or stop halfway, or make opening a file fail, for a moment at a time."""
    while not is_over:
        time.sleep(chance.uniform(0, 0.02))
        kind = chance.choice([resource.RLIMIT_FSIZE, resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE])
        soft, hard = normal_limits[kind]
        limit = chance.choice([0, 500, 5000, 20000]) if kind == resource.RLIMIT_FSIZE else 0
        resource.setrlimit(kind, (limit, hard))
        time.sleep(chance.uniform(0, 0.005))
        resource.setrlimit(kind, (soft, hard))


signal.signal(signal.SIGALRM, on_alarm)
sys.setswitchinterval(0.0002)
random.seed(seed)
outcomes = {name: [] for name in ("main", *map(str, range(THREADS)))}
breaker = threading.Thread(target=break_disk_at_times)
workers = [threading.Thread(target=work, args=(str(index), run_step)) for index in range(THREADS)]
for thread in (breaker, *workers):
    thread.start()
work("main", run_step_despite_timeouts)
signal.setitimer(signal.ITIMER_REAL, 0)
for thread in workers:
    thread.join()
is_over = True
breaker.join()
outcomes["random"] = random.random()
report = {
    "outcomes": outcomes,
    "lost_timeouts": len(set(raised_timeouts) ^ set(caught_timeouts)),
    "timeouts": len(raised_timeouts),
    "finished_calls": sum(finished_calls),
}
print(json.dumps(report))
