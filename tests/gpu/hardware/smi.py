"""What nvidia-smi says, which is the reference. It is also asked for the GPU, so that our missing one is a failure."""

import os
import subprocess


def _rows(*arguments):
    command = ["nvidia-smi", *arguments, "--format=csv,noheader,nounits"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines()
    return [[cell.strip() for cell in line.split(",")] for line in lines if line.strip()]


def chosen_gpu():
    """The UUID of the first GPU in `CUDA_VISIBLE_DEVICES`, or else of the machine's first."""
    try:
        gpus = _rows("--query-gpu=index,uuid")
    except FileNotFoundError:
        raise LookupError("nvidia-smi is not on PATH") from None
    except (OSError, subprocess.SubprocessError) as error:
        raise LookupError(f"nvidia-smi failed: {str(getattr(error, 'stdout', None) or error).strip()}") from None
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES", "GPU-").split(",")[0].strip()
    for row in gpus:
        if wanted == row[0] or (wanted.startswith("GPU-") and row[-1].startswith(wanted)):
            return row[-1]
    raise LookupError("CUDA_VISIBLE_DEVICES selects no whole GPU" if gpus else "nvidia-smi lists no GPU")


def query(option, fields):
    """About the GPU of a check."""
    return _rows(f"--query-{option}={fields}", f"--id={os.environ['CUDA_VISIBLE_DEVICES']}")


def number(cell, unit=1):
    """None for "[N/A]" and "[Not Supported]"."""
    return float(cell) * unit if cell[:1].isdigit() else None


def load():
    """Bytes in use, utilization from 0 to 1, and watts."""
    (row,) = query("gpu", "memory.used,utilization.gpu,power.draw")
    return list(map(number, row, (2**20, 0.01, 1)))
