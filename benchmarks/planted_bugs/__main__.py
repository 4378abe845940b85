"""Prints what catches each planted bug."""

import functools
import tempfile
from pathlib import Path

from benchmarks.planted_bugs import cases, measure
from tools import checkers


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        mypy = functools.partial(checkers.mypy, cache=folder)
        written = measure(cases("cases"), folder, mypy)
        literal = measure(cases("literals"), folder, mypy)

    print("| # | Bug | mypy | With the plugin | Run time | Plugin, literal sizes |")
    print("|---|---|---|---|---|---|")
    for number, case in cases("cases").items():
        bug, rewritten = written[number].bug, literal.get(number)
        cells = ["caught" * found for found in bug] if bug else ["cannot be written", "", ""]
        cells.append("caught" if rewritten and rewritten.bug and rewritten.bug.plugin else "")
        print(f"| {number} | {case.title} | {' | '.join(cells)} |")

    bugs = [outcome.bug for outcome in written.values() if outcome.bug]
    sound = sum(not any(outcome.twin) for outcome in written.values())
    six = sum(bool(bug and bug.plugin and not twin.plugin) for twin, bug in literal.values())
    print(f"\n- Twins that pass mypy, pass the plugin and run: {sound} of {len(written)}")
    print(f"- Bugs that can be written: {len(bugs)}")
    print(f"- Rejected by mypy alone: {sum(bug.mypy for bug in bugs)}")
    print(f"- Rejected with the plugin, as written: {sum(bug.plugin for bug in bugs)}")
    print(f"- Rejected with the plugin, with literal sizes: {six} of {len(literal)}")
    print(f"- Past both mypy and the run time: {sum(not (b.mypy or b.running) for b in bugs)}")


main()
