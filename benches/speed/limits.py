"""What the machine can do at best, as limits.c measures it."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from daemon import BenchmarkError
from speed.work import Work


@dataclass(frozen=True)
class Limits:
    """Each is a rate a second. Multiply-adds are known for `avx512` and `avx2` only."""

    bytes: float
    int8: float | None
    floats: float | None

    def least_seconds(self, work: Work) -> float:
        """The time if reading and multiplying overlapped fully, and nothing else took any."""
        return max(work.bytes / self.bytes, self.multiplying_seconds(work))

    def multiplying_seconds(self, work: Work) -> float:
        if not (self.int8 and self.floats):
            return 0
        return work.int8 / self.int8 + work.floats / self.floats

    def bound(self, work: Work) -> str:
        """The limit that the work meets first."""
        return (
            "multiplier" if self.multiplying_seconds(work) > work.bytes / self.bytes else "memory"
        )

    def __str__(self) -> str:
        text = f"{self.bytes / 1e9:.1f} GB/s"
        if self.int8 and self.floats:
            text += f", {self.int8 / 1e9:.0f} G int8 and {self.floats / 1e9:.0f} G float"
            text += " multiply-adds a second"
        return text

    def best(self, other: "Limits") -> "Limits":
        return Limits(
            max(self.bytes, other.bytes),
            max(self.int8 or 0, other.int8 or 0) or None,
            max(self.floats or 0, other.floats or 0) or None,
        )


def measure_limits(model: Path, threads: int, kernels: str) -> Limits:
    source = Path(__file__).with_name("limits.c")
    with tempfile.TemporaryDirectory(prefix="pilotlight-bench-") as folder:
        program = Path(folder) / "limits"
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        try:
            subprocess.run(["cc", "-O2", "-fopenmp", source, "-o", program], check=True)
            found = json.loads(subprocess.check_output([program, model], env=environment))
        except (OSError, subprocess.CalledProcessError) as error:
            raise BenchmarkError(
                f"The machine's limits are unknown: {error}. They need a cc with OpenMP."
            ) from error
    multipliers = found.get(kernels, {})
    return Limits(found["bytes"], multipliers.get("int8"), multipliers.get("float"))
