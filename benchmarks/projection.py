"""A projection, not a measurement: scaling efficiency from the bytes that a step must move.

It assumes that transfers do not overlap with computing, and leaves out latency and the optimiser.
"""

from __future__ import annotations

import argparse

CLUSTERS = ((1, 2), (1, 4), (1, 8), (8, 8), (64, 8))  # Hosts, and GPUs in each.


def ring_share(members: int) -> float:
    """What each member of a ring all-reduce sends, in copies of the tensor."""
    return 2 * (members - 1) / members


def transfer_seconds(flags: argparse.Namespace, hosts: int, gpus: int) -> dict[str, float]:
    gigabytes = flags.parameters * 4 / 1e9
    slowest_link = flags.gpu_link if hosts == 1 else min(flags.gpu_link, flags.network)
    return {
        "cpu": gigabytes * (2 * gpus / flags.host_link + ring_share(hosts) / flags.network),
        "mirrored": gigabytes * ring_share(hosts * gpus) / slowest_link,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--parameters", type=float, default=15.4e6, help="that the stage trains")
    parser.add_argument("--step_seconds", type=float, default=0.1, help="on one of your GPUs")
    parser.add_argument("--host_link", type=float, default=24, help="GB/s, CPU to all its GPUs")
    parser.add_argument("--gpu_link", type=float, default=12, help="GB/s, GPU to GPU")
    parser.add_argument("--network", type=float, default=3, help="GB/s, host to host")
    flags = parser.parse_args()
    print("Projected efficiency\nhosts x GPUs    cpu  mirrored")
    for hosts, gpus in CLUSTERS:
        cpu, mirrored = (
            flags.step_seconds / (flags.step_seconds + seconds)
            for seconds in transfer_seconds(flags, hosts, gpus).values()
        )
        print(f"{hosts:>5} x {gpus:<4} {cpu:>6.0%} {mirrored:>9.0%}")


if __name__ == "__main__":
    main()
