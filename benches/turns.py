"""Runs entrants in turns, and prints their medians and ratios."""

import statistics
import sys
from collections.abc import Callable, Mapping, Sequence

from programs import peer_rate

Entrants = dict[str, Callable[[], float]]


def in_turns(title: str, entrants: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {name: [] for name in entrants}
    for turn in range(rounds):
        print(f"{title}: round {turn + 1} of {rounds}", file=sys.stderr, flush=True)
        for name, entrant in entrants.items():
            found[name].append(entrant())
    return found


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def compare(title: str, entrants: Entrants, bases: Sequence[str], rounds: int) -> None:
    """Each of `entrants` gives rows a second, and is shown as a multiple of each of `bases`."""
    rates = in_turns(title, entrants, rounds)
    medians = {name: statistics.median(found) for name, found in rates.items()}
    print(f"\n| {title} | median rows/s | range | {' | '.join(f'× {base}' for base in bases)} |")
    print("|---" * (3 + len(bases)) + "|")
    for name in sorted(rates, key=lambda name: name in bases):
        ratios = " | ".join(f"{medians[name] / medians[base]:.2f}" for base in bases)
        print(
            f"| {name} | {figure(medians[name])} | {figure(min(rates[name]))} to {figure(max(rates[name]))} | {ratios} |"
        )
    print(flush=True)


def on_two_cores(title: str, ours: Callable[[int, int], float], peer: Sequence[object], rounds: int) -> None:
    """`ours` takes the processes and the workers in each. `peer` is a script and its flags."""
    script, *flags = peer
    entrants: Entrants = {
        "epochflow -w 2": lambda: ours(1, 2),
        "DDP": lambda: peer_rate(str(script), *flags),
        "epochflow -n 2": lambda: ours(2, 1),
        "1 process": lambda: peer_rate(str(script), *flags, "--processes", 1, "--threads", 2),
        "products": lambda: peer_rate(str(script), *flags, "--matmuls-only"),
    }
    compare(title, entrants, ["DDP", "1 process", "products"], rounds)
