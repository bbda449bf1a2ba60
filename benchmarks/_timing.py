"""Timing several ways to do the same work, in turns, so that a busy machine slows all alike."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any


def device_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    return parser


def median_seconds(ways: Mapping[str, Callable[[], Any]], *, turns: int) -> dict[str, float]:
    """A first turn is left out."""
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(turns + 1):
        for name, work in ways.items():
            started = time.perf_counter()
            work()
            if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
                for index in range(torch.cuda.device_count()):
                    if torch.cuda.memory_allocated(index):
                        torch.cuda.synchronize(index)
            seconds[name].append(time.perf_counter() - started)
    return {name: round(statistics.median(own[1:]), 5) for name, own in seconds.items()}


def against_the_quickest(seconds: Mapping[str, float]) -> dict[str, Any]:
    peer = min((name for name in seconds if not name.startswith("mmsub")), key=seconds.__getitem__)
    return {"seconds": seconds, "peer": peer, "ratio": round(seconds[peer] / seconds["mmsub"], 2)}
