"""Race fjax against JAX and PyTorch on the same work, and check that their results agree.

Each framework runs in its own process, because thread pools disturb each other, and the frameworks take turns,
round after round, so that a slow spell of the machine does not land on only one. Every step is waited for.
A step time is the best round's median. The exit status is 1 if a workload fails or disagrees with JAX.
"""

import argparse
import json
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import report
import suites
from frameworks import FRAMEWORKS, PEERS
from results import Failure, Outcome, Table, check_against_jax, keep_best
from suites import Workload

MEASURE = Path(__file__).with_name("measure.py")


def run_round(framework: str, workloads: Sequence[Workload], seconds: float) -> dict[Workload, Outcome]:
    """Measures, in one new process, each of the workloads that is written for this framework."""
    workloads = [workload for workload in workloads if framework not in workload.absent_from]
    if not workloads:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, MEASURE, framework, str(seconds), folder, *(each.name for each in workloads)]
        process = subprocess.run(command, capture_output=True, text=True)
        finished = {path.name: pickle.loads(path.read_bytes()) for path in Path(folder).iterdir()}
    last_words = process.stderr.strip().rpartition("\n")[2]
    crash = Failure(f"its process ended with status {process.returncode}. {last_words}".strip())
    return {workload: finished.get(workload.name, crash) for workload in workloads}


def race(frameworks: Sequence[str], workloads: Sequence[Workload], rounds: int, seconds: float) -> Table:
    table: Table = {workload: {} for workload in workloads}
    for number in range(1, rounds + 1):
        latest: Table = {workload: {} for workload in workloads}
        for framework in frameworks:
            print(f"round {number} of {rounds}: {FRAMEWORKS[framework].title}", file=sys.stderr)
            for workload, outcome in run_round(framework, workloads, seconds).items():
                latest[workload][framework] = outcome
        for workload, row in latest.items():
            for framework, outcome in check_against_jax(workload, row).items():
                table[workload][framework] = keep_best(table[workload].get(framework, outcome), outcome)
    return table


def installed(framework: str) -> bool:
    if find_spec(framework) is not None:
        return True
    missing = FRAMEWORKS[framework]
    print(f"Skipping {missing.title}, which is not installed: {missing.install}", file=sys.stderr)
    return False


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="workloads or whole suites (default: all)")
    parser.add_argument("--against", default=",".join(PEERS), help="peers, between commas (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--seconds", type=float, default=0.5, metavar="S", help="per workload and round (default: %(default)s)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    arguments = parser.parse_args()

    arguments.peers = list(dict.fromkeys(filter(None, arguments.against.split(","))))
    for peer in arguments.peers:
        if peer not in PEERS:
            parser.error(f"no peer is called {peer!r}; choose from {', '.join(PEERS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"cannot write {arguments.json}: its folder does not exist")
    try:
        arguments.workloads = suites.select(arguments.names)
    except LookupError as error:
        parser.error(str(error))
    return arguments


def main() -> int:
    arguments = parse_arguments()
    if find_spec("fjax") is None:
        sys.exit(f"fjax is not installed: {FRAMEWORKS['fjax'].install}")
    frameworks = ["fjax", *filter(installed, arguments.peers)]
    conditions = report.conditions(frameworks, arguments.rounds, arguments.seconds)
    table = race(frameworks, arguments.workloads, arguments.rounds, arguments.seconds)
    print(report.as_markdown(table, frameworks, conditions))
    if arguments.json:
        arguments.json.write_text(json.dumps(report.as_json(table, frameworks, conditions), indent=2) + "\n")
    return int(any(isinstance(outcome, Failure) for row in table.values() for outcome in row.values()))


if __name__ == "__main__":
    sys.exit(main())
