"""All that needs a GPU, in one command: python -m tools.on_gpu

It runs the tests, then the kernels again under each of compute-sanitizer's checks, and then the
benchmarks. A stage that fails does not stop the others. Run it from the root of a clone. It needs
the extras `test`, `examples` and `cudnn13` (or `cudnn12`), a PyTorch that is built for CUDA, and
compute-sanitizer from the CUDA toolkit.
"""

import os
import shutil
import subprocess
import sys

import shaped

TESTS = "tests/peers/cuda"
PYTEST = [sys.executable, "-m", "pytest"]
SANITIZED = [
    f"{TESTS}/table",
    *(f"{TESTS}/test_{x}.py" for x in ("kernels", "products", "graphs", "cudnn")),
]
OURS_ONLY = ["--kernel-name", "kns=shaped_"]
"""NVIDIA's own kernels are checked only for where they reach, which depends on what we pass."""


def stages() -> dict[str, list[str]]:
    """Each stage's command."""
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    checks = {
        f"compute-sanitizer's {tool}": [
            *(sanitizer, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"),
            *([] if tool == "memcheck" else OURS_ONLY),
            # Only memcheck is quick enough for the test of four billion elements.
            *(*PYTEST, *SANITIZED, *([] if tool == "memcheck" else ["-k", "not beyond"])),
        ]
        for tool in ("memcheck", "racecheck", "synccheck")
    }
    benchmarks = [sys.executable, "-m", "benchmarks.cuda"]
    return {"the tests": [*PYTEST, TESTS], **checks, "the benchmarks": benchmarks}


def passes(command: list[str]) -> bool:
    """Run a command, with the tests pointed at the GPU."""
    print("\n$", *command, flush=True)
    try:
        subprocess.run(command, env=os.environ | {"SHAPED_TEST_GPU": "1"}, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(error)
        return False
    return True


def main() -> None:
    """Exit with the names of the stages that failed."""
    try:
        print(shaped.Cuda().name)
    except shaped.DeviceUnavailable as error:
        sys.exit(str(error))
    failed = [name for name, command in stages().items() if not passes(command)]
    sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
