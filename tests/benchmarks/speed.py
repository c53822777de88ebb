"""Whole-process times and peak memory, compared with other tools: the figures of docs/performance.md.

    python tests/benchmarks/speed.py SPEECH [--peers VENV] [--calls CALLS]
        [--baseline CHECKOUT] [--only NAME ...]

SPEECH has a directory per speaker, CALLS has real calls, and CHECKOUT is another version of sepcli.
VENV has asteroid, torchaudio, speechbrain, onnx, onnxruntime and openvino.
The `gpu` case runs only when named.
"""

import argparse
import gc
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
from imageio_ffmpeg import get_ffmpeg_exe

from sepcli.audio.find import find_recordings
from sepcli.audio.read import load_audio
from sepcli.metrics.si_snr import compute_si_snr

RATE = 16000
SEPCLI = [sys.executable, "-m", "sepcli"]
BENCHMARK_DIRECTORY = Path(__file__).absolute().parent
DATA = BENCHMARK_DIRECTORY.parent / "data"
ASTEROID_ENVIRONMENT = ["env", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"]
"""Without this, Asteroid cannot load what it saved."""
ASTEROID_CHUNK_FLAGS = ["--ola-window", 4 * RATE, "--ola-hop", 7 * RATE // 2, "--ola-window-type", "hann"]
MEASUREMENT_SCRIPT = """
import os, sys, time
start = time.monotonic()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.monotonic() - start, usage.ru_maxrss / 1024, file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""
"""A child's peak memory starts at its parent's, so a small process does the measuring."""
RAW_FLAGS = ["--raw", "--subtype", "FLOAT"]
"""With random weights, a stream's fitted gain can be too low for 16 bits."""
MODELS = ("sandglasset", "sandglasset-3", "tf-splitnet", "conv-tasnet", "conv-tasnet-causal", "denoiser")


def measure_command(label, command, audio_seconds=None, run_count=1, stdin=os.devnull, removes_outputs=True):
    """Return the seconds and peak megabytes of the fastest of `run_count` runs."""
    results = []
    for _ in range(run_count):
        if removes_outputs:
            shutil.rmtree("separated", ignore_errors=True)
        with open(stdin, "rb") as source:
            command = list(map(str, command))
            result = subprocess.run(
                [sys.executable, "-S", "-c", MEASUREMENT_SCRIPT, *command],
                stdin=source,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
            )
        assert result.returncode == 0, result.stderr.decode()
        results.append(tuple(map(float, result.stderr.split()[-2:])))
    seconds, megabytes = min(results)
    print(
        f"  {label:44} {seconds:7.2f} s {megabytes:6.0f} MB",
        f"{audio_seconds / seconds:6.0f}x real time" if audio_seconds else "",
        flush=True,
    )
    return seconds, megabytes


def make_mixture(seconds, start=0):
    index = np.arange(start * RATE, (start + seconds) * RATE)
    return (SPEECH.take(index, mode="wrap") + SPEECH.take(index + len(SPEECH) // 2, mode="wrap")) / 2


def write_recording(seconds, rate=RATE):
    if not (path := Path(f"{seconds}-{rate}.wav")).exists():
        soundfile.write(path, make_mixture(seconds)[:: RATE // rate], rate)
    return path


def load_tracks(path, directory="separated", name="s"):
    return np.stack([load_audio(Path(directory, f"{path.stem}_{name}{n}.wav"))[0] for n in (1, 2)]).astype(
        float
    )


def create_peer_checkpoint(package="asteroid", name="asteroid-plain.pth"):
    if not (path := Path("full", name)).exists():
        command = [PEERS / "bin/python", DATA / "make_checkpoints.py", "full", "--full", package]
        subprocess.run(command, check=True, capture_output=True)
    return path


def build_peer_command(*arguments):
    return [*ASTEROID_ENVIRONMENT, PEERS / "bin/python", BENCHMARK_DIRECTORY / "peers.py", *arguments]


def benchmark_asteroid():
    model = create_peer_checkpoint()
    infer, command = (
        [*ASTEROID_ENVIRONMENT, PEERS / "bin/asteroid-infer", model, "-f", "--files"],
        [*SEPCLI, "separate", "--model", model],
    )
    long, short = write_recording(120), write_recording(3)
    peer_seconds = min(
        measure_command("asteroid-infer, 2 min whole", [*infer, long])[0],
        measure_command(
            "asteroid-infer, 2 min, half-overlapped chunks",
            [*infer, long, *ASTEROID_CHUNK_FLAGS[:2], *ASTEROID_CHUNK_FLAGS[4:]],
        )[0],
        measure_command("asteroid-infer, 2 min, sepcli's chunks", [*infer, long, *ASTEROID_CHUNK_FLAGS])[0],
    )
    subprocess.run(
        build_peer_command("export_asteroid_graph", model, "graph.onnx"), check=True, capture_output=True
    )
    graphs = [
        measure_command(f"{name}, 2 min", build_peer_command(f"run_{name}", "graph.onnx", long), run_count=2)[
            0
        ]
        for name in ("onnxruntime", "openvino")
    ]
    for precision in ("auto", "float32"):
        seconds = measure_command(
            f"sepcli, 2 min, precision {precision}", [*command, long, "--precision", precision]
        )[0]
        print(
            f"  -> {peer_seconds / seconds:.1f}x Asteroid's fastest, "
            f"{min(graphs) / seconds:.2f}x the faster graph"
        )
    outputs = []
    for precision in ("auto", "plain"):
        measure_command(
            f"sepcli --raw, 2 min, precision {precision}",
            [*command, long, *RAW_FLAGS, "--precision", precision],
        )
        outputs.append(load_tracks(long))
    print(f"  -> SI-SNR against plain float32: {compute_si_snr(*outputs).min():.1f} dB")
    time_ratio = measure_command("sepcli --raw, 3 s", [*command, short, *RAW_FLAGS], run_count=2)[0]
    actual = load_tracks(short)
    time_ratio /= measure_command("asteroid-infer, 3 s", [*infer, short], run_count=2)[0]
    print(
        f"  -> {time_ratio:.2f} of its time;",
        f"SI-SNR against its output {compute_si_snr(actual, load_tracks(short, '.', 'est')).min():.1f} dB",
    )


def benchmark_gpu():
    model, hour = create_peer_checkpoint(), write_recording(3600)
    command = [*SEPCLI, "separate", "--device", "cuda"]
    infer = [
        *ASTEROID_ENVIRONMENT,
        PEERS / "bin/asteroid-infer",
        model,
        "-f",
        "--device",
        "cuda",
        "--files",
        hour,
    ]
    sepcli_seconds = [
        measure_command(f"sepcli, 1 h {' '.join(flags)}", [*command, hour, "--model", model, *flags], 3600)[0]
        for flags in ([], ["--raw"])
    ]
    chunked = measure_command("asteroid-infer, 1 h, sepcli's chunks", [*infer, *ASTEROID_CHUNK_FLAGS], 3600)[
        0
    ]
    print(
        f"  -> {chunked / sepcli_seconds[0]:.1f}x Asteroid, and {chunked / sepcli_seconds[1]:.1f}x with --raw"
    )
    for seconds in (3600, 3):
        measure_command(f"the default, {seconds} s", [*command, write_recording(seconds)], seconds)
    measure_command("asteroid-infer, 1 h whole", infer, 3600)


def benchmark_speechbrain():
    model, clip = create_peer_checkpoint("speechbrain", "sepformer"), write_recording(30, 8000)
    peer_seconds = measure_command("SpeechBrain, 30 s", build_peer_command("run_speechbrain", model, clip))[0]
    sepcli_seconds = measure_command("sepcli, 30 s", [*SEPCLI, "separate", clip, "--model", model])[0]
    print(f"  -> {peer_seconds / sepcli_seconds:.1f}x")


def write_meeting(seconds):
    """A conversation of four of the speakers in SPEECH, with overlapping turns."""
    flags = ["--count", "1", "--speakers", "4", "--conversation", str(seconds), "--seed", "34", "-q"]
    if not (directory := Path(f"meeting-{seconds}")).exists():
        subprocess.run([*SEPCLI, "mix", ARGUMENTS.speech, *flags, "-o", directory], check=True)
    return next(directory.glob("mix/*.wav"))


def measure_separation(label, path, *flags, command=(*SEPCLI, "separate"), run_count=1):
    """Return the seconds per second of audio."""
    duration = soundfile.info(path).duration
    return measure_command(label, [*command, path, *flags], duration, run_count)[0] / duration


def benchmark_startup():
    clip = write_recording(3)
    commands = {
        "--help": [*SEPCLI, "--help"],
        "3 s clip": [*SEPCLI, "separate", clip],
        "import torch": [sys.executable, "-c", "import torch"],
        "import torch, with no garbage collection or teardown": [
            sys.executable,
            "-c",
            "import gc, os; gc.disable(); import torch; os._exit(0)",
        ],
    }
    for label, command in commands.items():
        measure_command(label, command, run_count=5)


def benchmark_conversations():
    meeting = write_meeting(3600)
    overlap_cost = measure_separation("2 h of constant overlap", write_recording(7200))
    meeting_cost = measure_separation("1 h meeting of four", meeting)
    print(f"  -> the meeting takes {meeting_cost / overlap_cost:.2f} of the time of constant overlap")
    if ARGUMENTS.baseline:
        command = ["env", f"PYTHONPATH={ARGUMENTS.baseline}", *SEPCLI, "separate"]
        baseline_cost = measure_separation("1 h meeting of four, the baseline", meeting, command=command)
        print(f"  -> {baseline_cost / meeting_cost:.2f}x the baseline")
    if ARGUMENTS.calls:
        paths = list(find_recordings(ARGUMENTS.calls))
        duration = sum(soundfile.info(path).duration for path in paths)
        measure_separation("1 min call", min(paths, key=lambda path: abs(soundfile.info(path).duration - 60)))
        seconds = measure_command(f"{len(paths)} calls", [*SEPCLI, "separate", *paths], duration)[0]
        print(f"  -> the calls take {seconds / duration / overlap_cost:.2f} of the time of constant overlap")


def benchmark_models():
    clip = write_recording(600)
    for model in MODELS:
        command = [*SEPCLI, "denoise" if model == "denoiser" else "separate"]
        measure_separation(f"{model}, 10 min", clip, "--model", model, command=command)
    measure_command("denoise with its default model, 10 min", [*SEPCLI, "denoise", clip], 600)
    measure_separation("sandglasset, 10 min, precision float32", clip, "--precision", "float32")


def benchmark_input_paths():
    clip = write_recording(600)
    subprocess.run(
        [get_ffmpeg_exe(), "-v", "error", "-i", clip, "-ar", "48000", "-ac", "2", "x.m4a"], check=True
    )
    measure_command("10 min, 48 kHz stereo M4A", [*SEPCLI, "separate", "x.m4a"], 600)
    measure_command("10 min, a pipe", [*SEPCLI, "separate", "-", "-o", "-"], 600, stdin=clip)
    from sepcli import Separator

    separator = Separator()
    for seconds in (3, 3, 600):
        samples, start = make_mixture(seconds), time.monotonic()
        separator(samples, RATE)
        print(f"  {f'API, {seconds} s':44} {time.monotonic() - start:7.3f} s")


def benchmark_batch():
    Path("many").mkdir()
    length_offsets = np.random.default_rng(0).integers(-RATE // 2, RATE // 2, 2000)  # the lengths vary
    for index, length_offset in enumerate(length_offsets):
        soundfile.write(f"many/{index}.wav", make_mixture(4, 3 * index)[: 3 * RATE + length_offset], RATE)
    measure_command("2,000 files of about 3 s", [*SEPCLI, "separate", "many"], 6000)
    measure_command("an up-to-date rerun", [*SEPCLI, "separate", "many"], removes_outputs=False)


def benchmark_interruptions():
    Path("inputs").mkdir()
    for index in range(400):
        soundfile.write(f"inputs/{index}.wav", make_mixture(6, 3 * index), RATE)
    command, rng = [*SEPCLI, "separate", "inputs", "-q", "-o"], random.Random(0)
    subprocess.run([*command, "clean"], check=True)
    kill_count = 0
    for _ in range(20):
        file_count = len(list(Path().glob("killed/*.wav")))
        with subprocess.Popen([*command, "killed"]) as process:
            while process.poll() is None and len(list(Path().glob("killed/*.wav"))) == file_count:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.3))
            process.kill()
        kill_count += process.returncode < 0
    subprocess.run([*command, "killed"], check=True)
    names = sorted(os.listdir("clean"))
    is_identical = names == sorted(os.listdir("killed")) and all(
        np.array_equal(load_audio(Path("clean", n))[0], load_audio(Path("killed", n))[0]) for n in names
    )
    print(f"  after {kill_count} kills while writing, the outputs equal a clean run's: {is_identical}")


def benchmark_scoring():
    for directory in ("set/mix", "set/s1", "set/s2", "estimates/s1", "estimates/s2"):
        Path(directory).mkdir(parents=True)
    for index in range(3000):
        a, b = make_mixture(10, index).reshape(2, -1) / 2
        signals = {
            "set/mix": a + b,
            "set/s1": a,
            "set/s2": b,
            "estimates/s1": b + a / 5,
            "estimates/s2": a + b / 5,
        }
        for directory, signal in signals.items():
            soundfile.write(f"{directory}/{index}.wav", signal, RATE)
    measure_command(
        "evaluate --estimates, 3,000 of 5 s", [*SEPCLI, "evaluate", "set", "--estimates", "estimates"], 15000
    )
    for path in Path("set").glob("*/*.wav"):
        if int(path.stem) >= 300:
            path.unlink()
    measure_command("evaluate, the default on 300 of 5 s", [*SEPCLI, "evaluate", "set"], 1500)


def benchmark_video():
    """Two moving photographs in 720p video at 30 fps."""
    photographs = [
        part for path in sorted(DATA.glob("faces/*.jpg")) for part in ("-loop", 1, "-r", 30, "-i", path)
    ]
    filter_graph = "[0][1]hstack,scale=1400:700,pad=1400:800,crop=1280:720:60+50*sin(t):20+20*sin(1.7*t)"
    flags = [
        "-filter_complex",
        filter_graph,
        "-t",
        20,
        "-pix_fmt",
        "yuv420p",
        "-preset",
        "veryfast",
        "loop.mp4",
    ]
    subprocess.run(list(map(str, [get_ffmpeg_exe(), "-v", "error", *photographs, *flags])), check=True)
    for seconds in (3, 120):
        inputs = ["-stream_loop", -1, "-i", "loop.mp4", "-i", write_recording(seconds)]
        flags = ["-t", seconds, "-c:v", "copy", "-ar", 48000, path := f"{seconds}.mp4"]
        subprocess.run(list(map(str, [get_ffmpeg_exe(), "-v", "error", *inputs, *flags])), check=True)
        measure_command(
            f"av, 720p, two faces, {seconds} s", [*SEPCLI, "separate", path, "--model", "av"], seconds
        )


def benchmark_training():
    for index, voice in enumerate(np.array_split(SPEECH, 8)):
        Path(f"speech/{index}").mkdir(parents=True)
        soundfile.write(f"speech/{index}/x.wav", voice, RATE)

    def time_step(model, steps, *settings):
        Path("r.toml").write_text(
            f"start_from = '{model}'\n[data]\nspeech = ['speech']\n[train]\n" + "\n".join(settings)
        )
        shutil.rmtree("runs", ignore_errors=True)
        command = [*SEPCLI, "train", "r.toml", "--set", f"train.steps={steps}", "--json"]
        last = json.loads(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1])
        return 60 * last["minutes"] / steps

    print(f"  a step of sandglasset, 8 crops of 2.5 s: {time_step('sandglasset', 60, 'batch = 8'):.2f} s")
    if PEERS:
        model = create_peer_checkpoint()
        peer_seconds = float(
            subprocess.run(
                build_peer_command("time_training_step", model, "10"), check=True, capture_output=True
            ).stdout
        )
        sepcli_seconds = time_step(model, 10, "seconds = 1", "optimiser = 'adamw'")
        print(
            f"  a step of full Conv-TasNet, 4 crops of 1 s: {sepcli_seconds:.2f} s, "
            f"and Asteroid's {peer_seconds:.2f} s"
        )


def benchmark_stream():
    import torch

    from sepcli import Streamer

    torch.set_num_threads(1)
    gc.freeze()  # as `sepcli stream` does
    for model in ("conv-tasnet-causal", "denoiser"):
        for rate in (RATE, 48000):
            streamer, times = Streamer(model, rate=rate), []
            for block in make_mixture(40).repeat(rate // RATE).reshape(-1, rate // 50):
                start = time.perf_counter()
                streamer.push(block)
                times.append(1000 * (time.perf_counter() - start))
            median, p99 = np.percentile(times, [50, 99])
            latency_ms = 1000 * streamer.delay(rate // 50)
            print(
                f"  {model} at {rate} Hz, in ms: median {median:.2f}, 99% {p99:.2f}, latency {latency_ms:.1f}"
            )


if __name__ == "__main__":
    CASES = {
        case.__name__.removeprefix("benchmark_"): case
        for case in (
            benchmark_asteroid,
            benchmark_speechbrain,
            benchmark_startup,
            benchmark_conversations,
            benchmark_models,
            benchmark_input_paths,
            benchmark_batch,
            benchmark_interruptions,
            benchmark_scoring,
            benchmark_stream,
            benchmark_video,
            benchmark_training,
            benchmark_gpu,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("speech", "--peers", "--calls", "--baseline"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--only", nargs="+", choices=CASES)
    ARGUMENTS = parser.parse_args()
    SPEECH = np.concatenate(
        [load_audio(path, RATE)[0] for path in list(find_recordings(ARGUMENTS.speech))[:100]]
    )
    PEERS = ARGUMENTS.peers
    with tempfile.TemporaryDirectory() as scratch_directory:
        os.chdir(scratch_directory)
        for name in ARGUMENTS.only or list(CASES)[0 if PEERS else 2 : -1]:
            print(name, flush=True)
            CASES[name]()
