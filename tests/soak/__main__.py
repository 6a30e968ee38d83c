"""Compares the library's keys with an independent notion of identity. See docs/soak.md."""

import argparse
import gc
import resource
import secrets
import sys
import time
from collections import Counter
from itertools import count

from soak.kernels import load_libraries
from soak.rounds import FAULTS, Round

HEADLINE = ("chunks", "distinct", "distinct and met again", "hits", *FAULTS)
PROGRESS_SECONDS = 30
FAULTS_SHOWN = 3


def arguments():
    parser = argparse.ArgumentParser(prog="python -m soak", description=__doc__)
    parser.add_argument("--chunks", type=float, default=1e7, help="stop after the round with this")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32), help="random by default")
    parser.add_argument("--first-round", type=int, default=0, help="to resume, or repeat a fault")
    return parser.parse_args()


def report(tally):
    for name in [*HEADLINE, *sorted(tally.keys() - set(HEADLINE))]:
        print(f"{tally[name]:>15,}  {name}")
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{time.process_time():.0f} s of CPU, and at most {megabytes} MiB")


def main():
    options = arguments()
    libraries = load_libraries()
    print(f"seed {options.seed}, from round {options.first_round}", flush=True)
    tally = Counter()
    faulty_rounds = 0
    reported = time.monotonic()
    # A round's ledger is a great many tuples in no cycle, so collect only between rounds.
    gc.freeze()
    gc.disable()
    for number in count(options.first_round):
        gc.collect()
        try:
            done = Round(libraries, options.seed, number).run()
        except KeyboardInterrupt:
            print(f"interrupted; resume with --first-round {number}")
            break
        except Exception as error:
            error.add_note(f"in round {number} of seed {options.seed}")
            raise
        tally.update(done.tally)
        faulty_rounds += done.first_fault is not None
        if done.first_fault and faulty_rounds <= FAULTS_SHOWN:
            print(f"round {number}: {done.first_fault[:4000]}", flush=True)
        is_done = tally["chunks"] >= options.chunks
        if is_done or time.monotonic() > reported + PROGRESS_SECONDS:
            reported = time.monotonic()
            counts = ", ".join(f"{tally[name]:,} {name}" for name in HEADLINE)
            print(f"before round {number + 1}: {counts}", flush=True)
        if is_done:
            break
    report(tally)
    return int(faulty_rounds > 0 or tally["chunks"] < options.chunks)


if __name__ == "__main__":
    sys.exit(main())
