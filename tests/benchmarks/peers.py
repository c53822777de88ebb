"""The commands that `speed.py` runs in the other tools' environment, one process each.

python peers.py FUNCTION ARGUMENT...
"""

import sys
import time

import numpy as np
import soundfile

CHUNK_SAMPLES, STEP_SAMPLES = 64000, 56000
"""sepcli's defaults, at 16 kHz."""


def run_speechbrain(model, recording):
    import torch
    from speechbrain.inference.separation import SepformerSeparation

    with torch.no_grad():
        mixture = torch.tensor(soundfile.read(recording, dtype="float32")[0])[None]
        tracks = SepformerSeparation.from_hparams(model).separate_batch(mixture)[0]
    soundfile.write("peer_output.wav", tracks, 8000)


def export_asteroid_graph(model, graph):
    import torch
    from asteroid.models import BaseModel

    torch.jit.script = lambda function: function  # Asteroid calls it, and torch has removed it
    network = BaseModel.from_pretrained(model).eval()
    torch.onnx.export(network, (torch.randn(1, CHUNK_SAMPLES),), graph, input_names=["mixture"], dynamo=False)


def separate_in_chunks(separate_chunk, recording):
    """Minimal chunked inference with overlap-add, and no alignment of speakers between chunks."""
    mixture, sample_rate = soundfile.read(recording, dtype="float32")
    padded, fade = np.pad(mixture, (0, CHUNK_SAMPLES)), np.linspace(0, 1, CHUNK_SAMPLES - STEP_SAMPLES)
    window, tracks = (
        np.concatenate([fade, np.ones(2 * STEP_SAMPLES - CHUNK_SAMPLES), fade[::-1]]),
        np.zeros((2, len(padded))),
    )
    for start in range(0, len(mixture) - len(fade), STEP_SAMPLES):
        tracks[:, start : start + CHUNK_SAMPLES] += (
            window * separate_chunk(padded[None, start : start + CHUNK_SAMPLES])[0]
        )
    for index, track in enumerate(tracks):
        soundfile.write(f"peer_output{index}.wav", track[: len(mixture)], sample_rate, "FLOAT")


def run_onnxruntime(graph, recording):
    from onnxruntime import InferenceSession, SessionOptions

    options = SessionOptions()
    options.intra_op_num_threads = 2
    session = InferenceSession(graph, options)
    separate_in_chunks(lambda chunk: session.run(None, {"mixture": chunk})[0], recording)


def run_openvino(graph, recording):
    from openvino import Core

    compiled = Core().compile_model(
        graph, "CPU", {"INFERENCE_NUM_THREADS": 2, "ENABLE_HYPER_THREADING": True}
    )
    separate_in_chunks(lambda chunk: compiled(chunk)[0], recording)


def time_training_step(model, step_count):
    """Asteroid's network and loss with Adam, on 4 crops of 1 s that are already in memory."""
    import torch
    from asteroid.losses import PITLossWrapper, pairwise_neg_sisdr
    from asteroid.models import BaseModel

    network, loss = BaseModel.from_pretrained(model).train(), PITLossWrapper(pairwise_neg_sisdr)
    optimizer, sources, start = (
        torch.optim.Adam(network.parameters()),
        torch.randn(4, 2, 16000),
        time.monotonic(),
    )
    for _ in range(int(step_count)):
        optimizer.zero_grad()
        loss(network(sources.sum(1)), sources).backward()
        optimizer.step()
    print((time.monotonic() - start) / int(step_count))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
