"""Score the bundled models on the dev sets with default settings: the figures of docs/models.md.

    python tests/benchmarks/quality.py dev-sets [MODEL ...] [--raw]

Updates weights/scores.toml, which `sepcli models` shows. `--raw` adds the scores without diarization.
"""

import sys
import tomllib
from pathlib import Path

import numpy as np

from sepcli import Separator
from sepcli.checkpoints import registry
from sepcli.data.layouts import find_items
from sepcli.evaluation import systems
from sepcli.evaluation.evaluate import evaluate_systems
from sepcli.evaluation.signals import load_signals
from sepcli.metrics import optional
from sepcli.metrics.si_snr import compute_si_snr

FEMALE_SPEAKER_IDS = {"84", "1462", "1673", "2277", "3536", "5338"}
SETS_BY_SPEAKER_COUNT = {2: ["dev-2mix", "dev-room", "dev-talk"], 3: ["dev-3mix"]}


def compute_si_snri(items, name, **options):
    return evaluate_systems(items, [systems.make_model_system(Separator(name, **options))])[0].get_item_means(
        "si_snri"
    )


def score_separator(name, directory, set_names):
    scores = {}
    for set_name in set_names:
        items = find_items(directory / set_name)
        si_snri = compute_si_snri(items, name, speakers=len(items[0].references))
        is_same_sex = np.array(
            [
                item.name[0] == item.name[1]
                if set_name == "dev-talk"
                else len({part.split("-")[0] in FEMALE_SPEAKER_IDS for part in item.name.split("_")}) == 1
                for item in items
            ]
        )
        print(
            f"{name} on {set_name}: {si_snri.mean():.2f} "
            f"({si_snri[is_same_sex].mean():.2f}, {si_snri[~is_same_sex].mean():.2f})"
        )
        if not scores and "--raw" in sys.argv:
            raw, plain = (
                compute_si_snri(items, name, raw=True, precision=precision).mean()
                for precision in ("auto", "plain")
            )
            print(f"  with --raw {raw:.3f}, and in plain float32 {plain:.3f}")
        scores[set_name] = si_snri.mean()
    return scores


def score_audio_visual(name, directory):
    scores = {
        set_name: compute_si_snri(find_items(directory / set_name), name).mean()
        for set_name in ("dev-faces-new", "dev-faces-same")
    }
    print(name, *(f"on {set_name}: {value:.2f}" for set_name, value in scores.items()))
    return scores


def score_denoiser(name, directory):
    items, model = find_items(directory / "dev-noisy"), Separator(name, denoise=True)
    baseline = systems.System("input", lambda signals, _: systems.Estimate(signals.mixture[None]))
    result, baseline_result = evaluate_systems(
        items, [systems.make_model_system(model), baseline], optional.load_metrics(["stoi", "pesq"])
    )
    si_snri, signals = result.get_item_means("si_snri"), [load_signals(item, []) for item in items]
    # Transient noise: the loudest tenth of its 32 ms frames contains over half of its energy.
    noises = [(s.mixture - s.references[0])[: len(s.mixture) // 512 * 512].reshape(-1, 512) for s in signals]
    energies = [np.sort(np.square(noise).sum(1)) for noise in noises]
    transient = np.array([energy[-len(energy) // 10 :].sum() > energy.sum() / 2 for energy in energies])
    clean = [
        compute_si_snr(model(s.references[0], s.sample_rate)[0].astype(float), s.references[0].astype(float))
        for s in signals
    ]
    print(f"{name}: {si_snri.mean():.2f}; steady noise {si_snri[~transient].mean():.2f}")
    print(f"  {transient.sum()} files of transient noise {si_snri[transient].mean():.2f}")
    print(
        *(
            f"  {metric} {baseline_result.get_item_means(metric).mean():.3f} -> "
            f"{result.get_item_means(metric).mean():.3f}"
            for metric in ("pesq", "stoi")
        )
    )
    print(f"  clean speech keeps {np.mean(clean):.1f} dB, at least {min(clean):.1f}")
    return {"dev-noisy": si_snri.mean()}


def score_model(name, directory):
    """Score a model on the sets of every speaker count that it supports."""
    capabilities = Separator(name).capabilities
    if capabilities.needs_video:
        return score_audio_visual(name, directory)
    counts = capabilities.stream_counts
    set_names = [set_name for count in counts for set_name in SETS_BY_SPEAKER_COUNT.get(count, ())]
    scores = score_separator(name, directory, set_names)
    return scores | score_denoiser(name, directory) if 1 in counts else scores


if __name__ == "__main__":
    path = registry.WEIGHTS_DIRECTORY / "scores.toml"
    table = tomllib.loads(path.read_text()) if path.exists() else {}
    for name in [name for name in sys.argv[2:] if name != "--raw"] or (
        *registry.BUNDLED_MODELS,
        *registry.CLASSICAL_MODELS,
    ):
        table[name] = score_model(name, Path(sys.argv[1]))
    sections = (
        f"\n[{name}]\n" + "".join(f"{set_name} = {value:.1f}\n" for set_name, value in scores.items())
        for name, scores in table.items()
    )
    path.write_text("# SI-SNRi in dB, written by tests/benchmarks/quality.py\n" + "".join(sections))
