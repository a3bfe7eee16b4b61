#!/usr/bin/env python3
"""Checks and times every card of this machine, and shows the recovery from a fault on each.

It needs Rust, the C compiler that Rust links with, and the cards' drivers, but no toolkit or SDK.
A card that CUDA and Vulkan both see is checked through each.
Stop whatever else uses the cards first, a running Pilotlight included.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from card_fault import show_recovery

ROOT = Path(__file__).resolve().parents[1]
AIM = 0.85


def run(*command: str | Path, echo: bool = False, **environment: str) -> str:
    """The standard output of a command that must succeed."""
    words = [str(word) for word in command]
    lines = []
    env = os.environ | environment
    with subprocess.Popen(words, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or []:
            lines.append(line)
            if echo:
                print(line, end="", flush=True)
    if process.returncode:
        sys.exit(f"This failed: {' '.join(words)}")
    return "".join(lines)


def build(profile: str, *what: str) -> str:
    """The path of the one program that cargo is asked for."""
    options = ["--profile", profile, "--message-format=json-render-diagnostics"]
    messages = [json.loads(line) for line in run("cargo", "build", *options, *what).splitlines()]
    return str([message["executable"] for message in messages if message.get("executable")][-1])


def has_validation_layer() -> bool:
    folders = os.environ.get("VK_LAYER_PATH", "/usr/share/vulkan/explicit_layer.d")
    manifest = "VkLayer_khronos_validation.json"
    return any(Path(folder, manifest).exists() for folder in folders.split(os.pathsep))


def check_kernels(program: str, card: str) -> None:
    def conform(*under: str, **environment: str) -> str:
        suite = [program, "suite::", "--test-threads=1"]
        return run(*under, *suite, echo=True, PILOTLIGHT_TEST_CARDS=card, **environment)

    print(f"== Conformance of {card}", flush=True)
    conform()
    if card.startswith("vulkan") and has_validation_layer():
        print("== The same under the validation layer", flush=True)
        printed = conform(
            VK_INSTANCE_LAYERS="VK_LAYER_KHRONOS_validation", VK_LAYER_VALIDATE_SYNC="1"
        )
        if "Validation Error" in printed:
            sys.exit("The validation layer has found fault.")
    elif card.startswith("vulkan"):
        print("Vulkan's validation layer is not installed, so it is left out.")
    elif shutil.which("compute-sanitizer"):
        for tool in ["memcheck", "racecheck"]:
            print(f"== compute-sanitizer, {tool}", flush=True)
            conform("compute-sanitizer", "--tool", tool, "--error-exitcode", "1")
    else:
        print("compute-sanitizer, of the CUDA toolkit, is not installed, so it is left out.")


def time_kernels(program: str, cards: list[str], small: bool) -> dict[str, float]:
    """Gives the peak bandwidth of each card whose driver tells it, in bytes a second."""
    print("== Kernels: memory read, with its share of the peak, and the rate on prompts")
    table = run(program, *cards, *(["--small"] if small else []), echo=True)
    peaks = re.findall(r"^(\w+:\d+):.* (\d+) GB/s at the peak", table, re.MULTILINE)
    return {card: int(peak) * 1e9 for card, peak in peaks}


def time_model(binary: str, model: str, card: str, peak: float, small: bool) -> None:
    def ask(*command: str) -> dict[str, Any]:
        return dict(json.loads(run(binary, *command, "-m", model, "--json", "--devices", card)))

    figures = ask("bench", *(["--prompt=16", "--generate=3", "--rounds=1"] if small else []))
    plan = ask("plan")
    prompt, generation = (figures[work]["tokens_per_second"] for work in ["prompt", "generation"])
    print(f"{card}: prompt {prompt:,.0f} tokens/s, generation {generation:.1f} tokens/s")
    if [device["id"] for device in figures["devices"]] != [card]:
        print("  The model did not run on this card alone, so that is not the card's speed.")
        return
    weights = next(device["weights"] for device in plan["devices"] if device["id"] == card)
    rate = weights * generation
    if peak:
        print(f"  Generation has {rate / peak:.0%} of the peak; the aim is {AIM:.0%}.")
    else:
        print(f"  Generation reads {rate / 1e9:.1f} GB/s; the aim is {AIM:.0%} of the card's peak.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name or a GGUF file; best, one that nearly fills a card")
    parser.add_argument("--small", action="store_true", help="only show that all of this runs")
    parser.add_argument(
        "--card", action="append", default=[], help="check only this one, such as vulkan:0"
    )
    args = parser.parse_args()
    model = str(Path(args.model).resolve()) if Path(args.model).is_file() else args.model
    profile = "dev" if args.small else "release"

    timer = build(profile, "-p", "pilotlight-kernels", "--bench", "cards")
    listing = run(timer, "--list", *args.card, echo=True)
    cards = re.findall(r"^(\w+:\d+) ", listing, re.MULTILINE)
    suite = build(profile, "-p", "pilotlight-kernels", "--test", "conformance")
    for card in cards:
        check_kernels(suite, card)
    peaks = time_kernels(timer, cards, args.small)
    print("\n== The model, through the daemon", flush=True)
    binary = build(profile, "--bin", "pilotlight")
    for card in cards:
        time_model(binary, model, card, peaks.get(card, 0), args.small)
    print("\n== A fault in the middle of an answer", flush=True)
    for card in cards:
        show_recovery(
            Path(binary), Path(model) if Path(model).is_file() else model, card, args.small
        )


if __name__ == "__main__":
    main()
