"""Makes a card fault in the middle of an answer, and shows the recovery. `card.py` runs it.

Under CUDA the fault is the card's own: `card_fault.c` slips a kernel with a stray store into the
worker. Under Vulkan that could reset the whole card and end the desktop, so the worker is killed.
"""

import argparse
import ctypes
import json
import os
import signal
import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from daemon import BenchmarkError, Daemon, serve

DELTAS_BEFORE = 6
QUESTION = {"prompt": "Tell me a long story about a lighthouse.", "temperature": 0}


def driver_path() -> str:
    """Where the dynamic loader finds the driver."""
    ctypes.CDLL("libcuda.so.1")
    mapped = (
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    )
    return next(path for path in mapped if Path(path).name.startswith("libcuda.so"))


def build_shim(folder: Path, trigger: Path) -> None:
    driver, source = driver_path(), Path(__file__).with_suffix(".c")
    command = ["cc", "-shared", "-fPIC", "-o", str(folder / "libcuda.so"), str(source)]
    command += [f"-DDRIVER={json.dumps(driver)}", f"-DTRIGGER={json.dumps(str(trigger))}"]
    if subprocess.run([*command, driver, "-ldl"], check=False).returncode:
        raise SystemExit(f"{source} does not build, so no fault can be provoked.")


def disturb(daemon: Daemon, card: str, trigger: Path | None, tokens: int) -> None:
    """With no trigger, it kills the worker."""
    before = daemon.ask(QUESTION | {"max_tokens": 2})["devices"]
    if card not in before:
        raise BenchmarkError(f"The model runs on {before}, and not on {card}. Use a smaller one.")
    old_worker = daemon.device(card)["pid"]

    arrivals, text = [], ""
    request = QUESTION | {"max_tokens": tokens, "ignore_eos": True, "stream": True}
    for event in daemon.events(request):
        if event["event"] == "delta":
            arrivals.append(time.perf_counter())
            text += event["text"]
            if len(arrivals) == DELTAS_BEFORE and trigger:
                trigger.touch()
            elif len(arrivals) == DELTAS_BEFORE:
                daemon.signal_worker(old_worker, signal.SIGKILL)
    if len(arrivals) <= DELTAS_BEFORE or (trigger and trigger.exists()):
        raise BenchmarkError("The answer ended before the fault could be provoked.")
    if not event["recoveries"]:
        raise BenchmarkError(f"The reply tells of no recovery: {event}")
    if event["finish"] != "length" or event["text"] != text:
        raise BenchmarkError(f"The answer is not whole: the deltas say {text!r}, and done {event}")

    history = daemon.ask({"op": "status"})["history"]
    reasons = [entry["reason"] or "" for entry in history if entry["device"] == card]
    sign = "error 700" if trigger else "SIGKILL"
    reason = next((reason for reason in reasons if sign in reason), None)
    if not reason:
        raise BenchmarkError(f"The status does not say {sign}: {history}")

    gaps = [end - start for start, end in pairwise(arrivals)]
    usual, longest = median(gaps[: DELTAS_BEFORE - 1]), max(gaps[DELTAS_BEFORE - 1 :])
    print(f"{card}: the answer was finished, on {', '.join(event['devices'])}.")
    print(f"  Between tokens: {usual * 1e3:,.0f} ms before, at most {longest * 1e3:,.0f} ms after.")
    print(f"  The status says: {reason}")

    def is_back() -> bool:
        device = daemon.device(card)
        if device["state"] != "ready" or device["pid"] == old_worker:
            return False
        return bool(daemon.ask(QUESTION | {"max_tokens": 2})["devices"] == before)

    daemon.wait_for(f"{card} was back at work", is_back, seconds=600)
    seconds = time.perf_counter() - arrivals[DELTAS_BEFORE - 1]
    print(f"  A new worker had the card's work back, unaided, within {seconds:.1f} s of the fault.")


def show_recovery(binary: Path, model: Path | str, card: str, small: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="pilotlight-fault-") as name:
        # The shim takes the trigger away from inside the worker.
        settings = [f"devices.use={card}", f"worker.writable={name}"]
        options = argparse.Namespace(binary=binary, threads=None, set=settings)
        folder = Path(name)
        trigger = folder / "trigger" if card.startswith("cuda") else None
        if trigger:
            build_shim(folder, trigger)
        path = os.pathsep.join(filter(None, [name, os.environ.get("LD_LIBRARY_PATH")]))
        with serve(model, options, ["env", f"LD_LIBRARY_PATH={path}"]) as daemon:
            disturb(daemon, card, trigger, 24 if small else 128)
