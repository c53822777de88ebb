"""Pipes, signals, a full disk, parallel runs and a cluster, with real processes."""

import io
import json
import os
import resource
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import soundfile

from sepcli import Separator
from sepcli.batch import metadata
from tests.support import (
    EXAMPLE,
    RATE,
    compute_snr_db,
    list_files,
    read_audio,
    run_cli,
    run_cli_json,
    run_ffmpeg,
    start_cli,
    wait_until,
    write_audio,
)

MIX = EXAMPLE / "mix.wav"
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def write_inputs(mixture, file_count, repeat_count=1):
    for index in range(file_count):
        write_audio(f"in/{index:02}.wav", np.tile(np.roll(mixture, 999 * index), repeat_count))


def have_same_tracks(directory, other_directory):
    return list_files(directory) == list_files(other_directory) and all(
        np.array_equal(read_audio(f"{directory}/{name}"), read_audio(f"{other_directory}/{name}"))
        for name in list_files(directory)
    )


def test_stdout_gets_one_float_wav():
    output = run_cli("separate", "-", "-o", "-", stdin=run_ffmpeg("-i", MIX, "-f", "wav", "-")).stdout_bytes
    assert output == run_cli("separate", MIX, "-o", "-").stdout_bytes
    assert soundfile.info(io.BytesIO(output)).subtype == "FLOAT"
    assert compute_snr_db(soundfile.read(io.BytesIO(output))[0].T, Separator()(MIX).audio) > 80


def test_piped_input_never_matches_an_earlier_run():
    run_cli("separate", "-", stdin=MIX.read_bytes())
    assert list_files() == ["stdin_s1.wav", "stdin_s2.wav"]
    assert "was made from standard input" in run_cli("separate", "-", stdin=MIX.read_bytes(), status=1).stderr


def test_file_redirected_to_stdin_is_not_replaced():
    run_cli("separate", "-", stdin=MIX.read_bytes())
    expected = (path := Path("separated/stdin_s1.wav")).read_bytes()
    with path.open("rb") as file, start_cli("separate", "-", "--overwrite", stdin=file) as process:
        assert b"would replace the input" in process.stderr.read()
    assert process.returncode == 1 and path.read_bytes() == expected


def test_output_starts_before_the_input_ends_and_a_broken_pipe_prints_nothing():
    data, finished = run_ffmpeg("-stream_loop", 5, "-i", MIX, "-f", "wav", "-"), threading.Event()
    with start_cli(
        "separate", "-", "-o", "-", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:

        def write_stdin():
            subprocess.run(["cat"], input=data, stdout=process.stdin, check=False)
            finished.wait(120)
            process.kill() if not finished.is_set() else process.stdin.close()

        threading.Thread(target=write_stdin, daemon=True).start()
        assert len(io.BufferedReader(process.stdout).read(5 * RATE * 8)) == 5 * RATE * 8
        process.stdout.close()
        finished.set()
        assert process.stderr.read() == b"" and process.wait() == 141


@pytest.mark.parametrize(
    ("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_interrupted_run_leaves_complete_tracks_and_a_rerun_finishes(mixture, signal_number, status):
    write_inputs(mixture, 24, repeat_count=2)
    with start_cli(
        "separate",
        "in",
        "-q",
        "--threads",
        1,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_until(Path("separated/01_s2.wav").exists)
        process.send_signal(signal_number)
        assert process.stderr.read() == b"" and process.wait() == status
    complete_tracks = [name for name in list_files() if not name.startswith(".")]
    assert signal_number == signal.SIGKILL or complete_tracks == list_files()
    assert all(len(read_audio(f"separated/{name}")) == 2 * len(mixture) for name in complete_tracks)
    assert {result["status"] for result in run_cli_json("separate", "in")} == {"ok", "skipped"}
    run_cli("separate", "in", "-o", "clean")
    assert have_same_tracks("separated", "clean")


@pytest.mark.parametrize("format", ["wav", "flac"])
def test_full_disk_fails_one_job_and_leaves_no_partial_file(mixture, format):
    write_audio("long.wav", mixture), write_audio("short.wav", mixture[:4000])

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40000, 40000))

    with start_cli(
        "separate", "long.wav", "short.wav", "--format", format, "-q", preexec_fn=limit_file_size
    ) as process:
        assert process.stderr.read() == b"sepcli: long.wav: File too large\n" and process.wait() == 1
    assert list_files() == [f"short_s1.{format}", f"short_s2.{format}"]


def test_parallel_runs_share_one_output_directory(mixture):
    write_inputs(mixture, 6)
    write_audio("a/x.wav", mixture), write_audio("b/x.wav", mixture[::-1])
    runs = [
        start_cli("separate", f"{directory}/x.wav", "in", "--json", stdout=subprocess.PIPE)
        for directory in "ab"
    ]
    outcomes = [[json.loads(line)["status"] for line in run.communicate()[0].splitlines()] for run in runs]
    assert sorted(outcome[0] for outcome in outcomes) == ["failed", "ok"]
    assert "failed" not in outcomes[0][1:] + outcomes[1][1:] and len(list_files()) == 14
    assert len({metadata.read_metadata(Path(f"separated/x_s{number}.wav")).content for number in (1, 2)}) == 1


def test_progress_shows_on_a_terminal_only(mixture):
    write_inputs(mixture, 3)
    primary_fd, secondary_fd = os.openpty()
    with start_cli(
        "separate", "in", stderr=secondary_fd, stdout=subprocess.PIPE, env=os.environ | {"TERM": "xterm"}
    ) as process:
        output = b""
        while b"3 done" not in output:
            output += os.read(primary_fd, 4096)
        assert len(process.stdout.read().splitlines()) == 6
    assert b"0:00:16 of audio, " in output and b"left" in output
    assert run_cli("separate", "in").stderr.startswith("0 done, 3 up to date, 0 failed")


def test_cluster_recovers_from_a_killed_worker(mixture):
    from distributed import Client, LocalCluster

    write_inputs(mixture, 24, repeat_count=2)
    Path("in/bad.wav").touch()
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as cluster, Client(cluster) as client:
        worker_pid = next(iter(client.run(os.getpid).values()))
        with start_cli(
            "separate", "in", "--cluster", cluster.scheduler_address, "--json", stdout=subprocess.PIPE
        ) as process:
            wait_until(lambda: len(list(Path().glob("separated/*_s2.wav"))) >= 3)
            os.kill(worker_pid, signal.SIGKILL)
            assert len(list_files()) < 48
            results = {result["input"]: result for result in map(json.loads, process.stdout)}
    assert process.returncode == 1 and len(results) == 25
    assert [name for name, result in results.items() if result["error"]] == ["in/bad.wav"]
    assert results["in/00.wav"]["outputs"][0] == "separated/00_s1.wav"
    assert [result["status"] for result in run_cli_json("separate", "in", status=1)].count("skipped") == 24
    run_cli("separate", "in", "-o", "clean", status=1)
    assert have_same_tracks("separated", "clean")


CRASHING_PRELOAD = """
import os
from sepcli.batch.worker import Worker

def run_job(self, job, on_progress, original=Worker.run_job):
    return os._exit(1) if job.stem.name == "01" else original(self, job, on_progress)

Worker.run_job = run_job
"""


def test_only_the_job_that_crashes_its_worker_fails(mixture):
    import dask
    from distributed import LocalCluster

    write_inputs(mixture, 4)
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(n_workers=1, threads_per_worker=4, preload=[CRASHING_PRELOAD], **LOOPBACK) as cluster,
    ):
        results = run_cli_json("denoise", "in", "--cluster", cluster.scheduler_address, status=1)
    assert {result["input"]: result["error"] for result in results if result["error"]} == {
        "in/01.wav": "in/01.wav: every worker that ran this job died"
    }
    assert len(results) == 4
    assert [name for name in list_files() if not name.startswith(".")] == [
        f"0{index}_speech.wav" for index in (0, 2, 3)
    ]
