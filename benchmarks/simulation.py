"""The long form of the simulation: python -m benchmarks.simulation [SCHEDULES] [--first SEED] [--trace]"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter

import simulation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schedules", nargs="?", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first schedule")
    parser.add_argument("--trace", action="store_true", help="print every step of each schedule")
    options = parser.parse_args()
    happened: Counter[str] = Counter()
    broken: dict[str, list[int]] = {}
    began = time.monotonic()
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as directory:
        for seed in range(options.first, options.first + options.schedules):
            try:
                world = simulation.run(seed, directory)
            except simulation.Violation as violation:
                broken.setdefault(violation.rule, []).append(seed)
                print(violation if options.trace else f"Seed {seed}: {violation.rule}", flush=True)
            else:
                happened.update(world.happened)
                if options.trace:
                    print(world.trace())
    print(", ".join(f"{name} {count:,}" for name, count in happened.most_common()))
    seconds = f"{time.monotonic() - began:.0f} s ({time.process_time():.0f} s of CPU)"
    print(f"{options.schedules:,} schedules in {seconds}. Violations: {sum(map(len, broken.values())) or 'none'}")
    for rule, seeds in broken.items():
        print(f"{rule}: {len(seeds)}. To replay one: python -m benchmarks.simulation 1 --first {seeds[0]} --trace")
    sys.exit(bool(broken))


if __name__ == "__main__":
    main()
