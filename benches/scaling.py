"""A model of a step's time on many hosts. It is arithmetic, and network.py checks it where it can be measured."""

import math
from dataclasses import dataclass

# TCP's share of an Ethernet frame of 1,514 bytes.
GOODPUT = 1448 / 1514
# These two are assumptions: the one-way delay, and what a message costs its sender and its receiver.
DELAY_SECONDS = 50e-6
MESSAGE_SECONDS = 10e-6
# Timely's messages to each peer for a burst of steps, as traffic.py counts them at 32 processes.
PROGRESS_MESSAGES = 20


@dataclass
class Model:
    bytes: float
    # The share of the bytes whose gradient comes last, and whose weights are needed first.
    first_layer: float
    # The shares of a step's compute that follow the first gradient, and that precede the need for the last weights.
    backward: float
    forward: float
    # The share of a gradient that is sent, once its zeros are left out.
    density: float
    # The all-gathers in a step.
    rounds: int

    def step_seconds(self, compute: float, hosts: int, megabits: float, wire: str) -> float:
        """`compute` is one host's seconds in a step."""
        one_way = self.bytes * (0.5 if wire == "bf16" else 1) * (hosts - 1) / hosts / (GOODPUT * megabits * 125e3)
        transfers = [(self.density * one_way, self.backward), (one_way, self.forward)]
        busy = compute + sum(max(self.first_layer * seconds, seconds - share * compute) for seconds, share in transfers)
        hops = 2 + self.rounds * (1 if hosts <= 4 else math.ceil(math.log2(hosts)))
        messages = (hosts - 1) * (2 + PROGRESS_MESSAGES / min(max(hosts // 2, 1), 16))
        return busy + hops * DELAY_SECONDS + messages * MESSAGE_SECONDS


AUTOENCODER = Model(bytes=8.97e6, first_layer=0.36, backward=0.45, forward=0.2, density=0.65, rounds=3)
GPT = Model(bytes=5.34e6, first_layer=0.41, backward=0.45, forward=0.2, density=1, rounds=2)
# This has the shape of GPT-2's smallest model, whose embedding is a third of it.
LARGE_GPT = Model(bytes=498e6, first_layer=0.31, backward=0.45, forward=0.2, density=1, rounds=2)


def main() -> None:
    print("| the share of a step that computes | Gbit/s | --wire | 10 hosts | 100 | 1,000 |\n" + "|---" * 6 + "|")
    for name, model, compute in [("autoencoder", AUTOENCODER, 0.06), ("498 MB", LARGE_GPT, 10.0)]:
        for gigabits, wire in [(1, "f32"), (1, "bf16"), (10, "f32"), (100, "f32")]:
            steps = [model.step_seconds(compute, hosts, 1000 * gigabits, wire) for hosts in [10, 100, 1000]]
            shares = " | ".join(f"{compute / step:.2f}" for step in steps)
            print(f"| {name}, {compute:g} s a step | {gigabits} | {wire} | {shares} |")


if __name__ == "__main__":
    main()
