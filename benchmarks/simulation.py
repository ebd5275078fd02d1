"""The long form of the simulation: python -m benchmarks.simulation [SCHEDULES] [--first SEED] [--kind K] [--trace]"""

import argparse
import gc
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
    parser.add_argument("--kind", choices=simulation.KINDS, help="run this kind only; by default the seed chooses")
    parser.add_argument("--trace", action="store_true", help="print every step of each schedule")
    options = parser.parse_args()
    happened: Counter[str] = Counter()
    runs: Counter[str] = Counter()
    cpu_seconds = dict.fromkeys(simulation.KINDS, 0.0)
    broken: dict[tuple[str, str], list[int]] = {}
    gc.freeze()
    gc.set_threshold(50_000)
    began = time.monotonic()
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as directory:
        for seed in range(options.first, options.first + options.schedules):
            kind, cpu_before = options.kind or simulation.kind_of(seed), time.process_time()
            try:
                world = simulation.run(seed, directory, kind)
            except simulation.Violation as violation:
                broken.setdefault((kind, violation.rule), []).append(seed)
                print(violation if options.trace else f"Seed {seed} ({kind}): {violation.rule}", flush=True)
            else:
                happened.update(world.happened)
                if options.trace:
                    print(world.trace())
            runs[kind] += 1
            cpu_seconds[kind] += time.process_time() - cpu_before
    print(", ".join(f"{name} {count:,}" for name, count in happened.most_common()))
    print(", ".join(f"{kind} {count:,} ({cpu_seconds[kind]:.0f} s)" for kind, count in runs.items()))
    seconds = f"{time.monotonic() - began:.0f} s ({time.process_time():.0f} s of CPU)"
    print(f"{options.schedules:,} schedules in {seconds}. Violations: {sum(map(len, broken.values())) or 'none'}")
    for (kind, rule), seeds in broken.items():
        replay = f"python -m benchmarks.simulation 1 --first {seeds[0]} --kind {kind} --trace"
        print(f"{rule}: {len(seeds)}. To replay one: {replay}")
    sys.exit(bool(broken))


if __name__ == "__main__":
    main()
