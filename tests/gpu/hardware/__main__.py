"""Runs every hardware check in under five minutes, and writes what each saw to one JSON file.

The status is 0 if no check failed, 1 if one did, and 2 if there is no GPU or the checks cannot start.
"""

# Only the standard library is imported here. Each check has its own process, so no crash or hang stops the rest.
import argparse
import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from tests.gpu.hardware import smi

ROOT = Path(__file__).resolve().parents[3]
CHECKS = (
    *("facts", "alone", "two_processes", "forked_loader", "energy_counter", "short_tasks", "call_times"),
    *("edge_cost", "gpu_sync", "out_of_memory", "first_screen", "example", "nsight"),
)
ALL_SECONDS, LONGEST_CHECK, SHORTEST_CHECK = 280, 90, 12


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.hardware", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.add_argument(
        "--wheels", type=Path, default=ROOT / "wheels", metavar="DIR", help="our dependencies (default: wheels/)"
    )
    parser.add_argument("--only", action="append", choices=CHECKS, metavar="CHECK", help=", ".join(CHECKS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the time that each load runs for")
    args = parser.parse_args()
    deadline = time.monotonic() + ALL_SECONDS
    found = {"status": "unfinished", "reason": None, "python": sys.version, "system": platform.platform(), "checks": {}}

    def save(**values):
        found.update(values)
        try:
            args.output.write_text(json.dumps(found, indent=1) + "\n")
        except OSError as error:
            parser.error(f"cannot write {args.output}: {error.strerror}")

    def give_up(status, reason):
        save(status=status, reason=reason)
        print(f"{status}: {reason}", file=sys.stderr)
        return 2

    save()
    try:
        uuid = smi.chosen_gpu()
    except LookupError as error:
        return give_up("no_gpu", str(error))
    save(gpu=uuid)
    # The last check's sampler may still be writing.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        env = _environment(Path(folder), args.wheels) | {"CUDA_VISIBLE_DEVICES": uuid}
        trial = [sys.executable, "-c", "import tests.gpu.hardware.checks, rich"]
        if (done := subprocess.run(trial, env=env, capture_output=True, text=True)).returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            return give_up("not_started", f"{cause}. Put the wheels of our dependencies in {args.wheels}.")
        names = args.only or CHECKS
        for later, name in zip(range(len(names) - 1, -1, -1), names, strict=True):
            limit = min(LONGEST_CHECK, deadline - time.monotonic() - later * SHORTEST_CHECK)
            result = found["checks"][name] = _run(name, Path(tempfile.mkdtemp(dir=folder)), env, args.scale, limit)
            save()
            print(f"{name:16}{result['status']:8}{result['seconds']:5.1f} s  {result['reason'] or ''}", flush=True)
    failed = any(result["status"] in ("failed", "error") for result in found["checks"].values())
    save(status="failed" if failed else "passed")
    return int(failed)


def _environment(folder, wheels):
    """The wheels are unpacked and not installed, since the machine may have no pip.

    They come before the checkout, so that our own wheel is measured, with its compiled hot path, if it is among them.
    """
    for wheel in wheels.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder / "site-packages")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("INSTRUMENT_", "OTEL_"))}
    paths = [folder / "site-packages", ROOT, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    return env | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}


def _run(name, folder, env, scale, limit):
    command = [sys.executable, "-m", "tests.gpu.hardware.checks", name, str(scale)]
    log, saved, began = folder / "log", folder / "findings.json", time.monotonic()
    with log.open("w") as out:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=out, stderr=out, start_new_session=True)
    try:
        ending = f"it ended with status {process.wait(limit)}"
    except subprocess.TimeoutExpired:
        ending = f"it was stopped after {limit:.0f} s"
    finally:
        # Whatever it left running would load the GPU during the next check.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    result = {"status": "error", "reason": ending} | (json.loads(saved.read_text()) if saved.exists() else {})
    return result | {"seconds": time.monotonic() - began, "output": log.read_text(errors="replace")[-4000:]}


if __name__ == "__main__":
    sys.exit(main())
