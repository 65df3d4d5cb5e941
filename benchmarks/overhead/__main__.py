"""Run with `make bench`, or `python -m benchmarks.overhead [PART ...]`, on an idle machine."""

import argparse
import os
from importlib.metadata import distributions

import torch

from benchmarks.overhead import (
    evaluation,
    event_files,
    growth,
    live,
    peers,
    sampling,
    sizes,
    summary_writer,
)
from nbmonitor.torch_utils.environment import describe_environment

PARTS = {
    part.__name__: part
    for part in (
        *(peers.scalars, peers.histograms, peers.reading),
        *(live.dashboard, live.gpu, growth.memory, growth.scaling),
        *(sampling.coverage, sampling.operators),
        *(sizes.sizes, sizes.writer),
        *(summary_writer.add_scalar, summary_writer.add_image, summary_writer.image_memory),
        *(event_files.event_files, evaluation.evaluation),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    machine = describe_environment(())
    tools = (each for each in distributions() if each.name in ("torch", "tensorboard", "wandb"))
    packages = ", ".join(sorted(f"{tool.name} {tool.version}" for tool in tools))
    print(f"{machine['processors']['name']}, {machine['processors']['logical']} cores, one thread")
    print(f"Python {machine['python']}, {packages}")
    print(f"Medians of up to {arguments.rounds} rounds, with the lowest and highest in brackets")
    for name in arguments.parts or PARTS:
        print(f"\n{PARTS[name].__doc__}")
        PARTS[name](arguments.rounds)


if __name__ == "__main__":
    main()
