"""Runs entrants in turns, and prints their medians and ratios."""

import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from programs import waiting_peer

Entrants = dict[str, Callable[[], float]]

# These are the ways to give PyTorch two cores.
EAGER: dict[str, Sequence[object]] = {"DDP": [], "1 process": ["--processes", 1, "--threads", 2]}
EAGER_AND_COMPILED = EAGER | {f"compiled {name}": [*flags, "--compile"] for name, flags in EAGER.items()}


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


def waiting_peers(stack: ExitStack, peer: Sequence[object], ways: Mapping[str, Sequence[object]]) -> Entrants:
    """Starts `peer`, a script with its flags, once in each of the `ways`. They end with `stack`."""
    return {name: stack.enter_context(waiting_peer(*peer, *flags)) for name, flags in ways.items()}


def on_two_cores(
    title: str,
    ours: Callable[[int, int], float],
    peer: Sequence[object],
    rounds: int,
    ways: Mapping[str, Sequence[object]] = EAGER,
) -> None:
    """`ours` takes the processes and the workers in each. `peer` is a script and its flags."""
    with ExitStack() as stack:
        peers = waiting_peers(stack, peer, {**ways, "products": ["--matmuls-only"]})
        entrants: Entrants = {"epochflow -w 2": partial(ours, 1, 2), "epochflow -n 2": partial(ours, 2, 1)}
        compare(title, entrants | peers, list(peers), rounds)
