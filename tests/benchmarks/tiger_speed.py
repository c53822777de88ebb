"""Compare sepcli's TIGER with its authors' code: CPU time on one thread, and the agreement of the outputs.

    python -m tests.benchmarks.tiger_speed CHECKOUT [--model DIRECTORY] [--seconds 4]

CHECKOUT is your own clone of https://github.com/JusperLee/TIGER, whose model code this script executes.
"""

import argparse
import contextlib
import importlib
import io
import json
import sys
import time
import types
from pathlib import Path

import safetensors.torch
import torch

from sepcli.checkpoints import registry
from sepcli.inference.device import has_bfloat16
from sepcli.inference.optimize import optimize_for_inference
from sepcli.machine import reuse_freed_memory
from tests.support import EXAMPLE, compute_snr_db, read_audio

CPU = torch.device("cpu")


def load_reference_network(checkout, weights_path, config_path):
    # Empty packages skip the `__init__` files, which import the dependencies of other models.
    for name in ("look2hear", "look2hear.layers", "look2hear.models"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(checkout.joinpath(*name.split(".")))]
    with contextlib.redirect_stdout(io.StringIO()):
        network = importlib.import_module("look2hear.models.tiger").TIGER(
            **json.loads(config_path.read_text())
        )
    network.load_state_dict(safetensors.torch.load_file(weights_path))
    return network.eval()


def time_network(network, clip):
    """Return the CPU seconds and the output."""
    start = time.process_time()
    with torch.inference_mode():
        output = network(clip).numpy()
    return time.process_time() - start, output


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--model", default="tiger")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    location = registry.locate_model(arguments.model)
    model, reference = (
        registry.load_model_files(location),
        load_reference_network(arguments.checkout, *location.files),
    )
    networks = {
        "The authors', with sepcli's allocator settings": reference,
        "sepcli, float32": optimize_for_inference(model.network, CPU, "float32"),
    }
    if has_bfloat16(CPU):
        networks["sepcli, bfloat16"] = optimize_for_inference(model.network, CPU, "auto")
    clip = torch.from_numpy(
        read_audio(EXAMPLE / "mix.wav")[None, : round(arguments.seconds * model.sample_rate)]
    )
    # The allocator settings cannot be undone, so the baseline runs first.
    baseline = [time_network(reference, clip) for _ in range(arguments.repeats)]
    reuse_freed_memory()
    runs = {"The authors'": baseline} | {name: [] for name in networks}
    for _ in range(arguments.repeats):  # interleaved, so that a change of load affects every network
        for name, network in networks.items():
            runs[name].append(time_network(network, clip))
    times = {name: min(seconds for seconds, _ in results) for name, results in runs.items()}
    duration, baseline_seconds = clip.shape[1] / model.sample_rate, next(iter(times.values()))
    print("| Code | CPU s per s | Speed-up | Agreement (dB) |\n|---|---|---|---|")
    for name, seconds in times.items():
        snr = f"{compute_snr_db(runs[name][0][1], baseline[0][1]):.0f}" if name.startswith("sepcli") else ""
        print(f"| {name} | {seconds / duration:.2f} | {baseline_seconds / seconds:.1f} | {snr} |")


if __name__ == "__main__":
    main()
