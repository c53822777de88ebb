"""Export a network as an ONNX graph, verified in ONNX Runtime before the file is committed."""

import logging
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.atomic import write_atomically
from sepcli.checkpoints.format import Model
from sepcli.errors import SepcliError, UsageError, make_missing_extra_error
from sepcli.metrics.si_snr import compute_si_snr
from sepcli.models import get_architecture_name
from sepcli.models.base import SeparatorNetwork
from sepcli.models.framed import FramedSeparator
from sepcli.models.streaming_state import StreamingState

STREAM_SECONDS, OFFLINE_SECONDS = 0.02, 4.0
VERIFIED_BLOCK_COUNT = 25
MIN_SI_SNR_DB = 50


class OfflineGraph(nn.Module):
    """Maps a clip to (tracks,), with no state."""

    lag_samples = 0

    def __init__(self, network: SeparatorNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, audio: Tensor) -> tuple[Tensor, ...]:
        return (self.network(audio),)


class StreamingGraph(nn.Module):
    """Maps one block and the state tensors to (tracks, *next state tensors)."""

    def __init__(self, network: FramedSeparator) -> None:
        super().__init__()
        self.network = network
        self.lag_samples = network.config.window - network.config.stride

    def forward(self, audio: Tensor, *state_tensors: Tensor) -> tuple[Tensor, ...]:
        state, length = StreamingState(state_tensors), audio.shape[1]
        tracks = self.network.process_block(state.prepend_context(audio, self.lag_samples), state)
        tracks = tracks + F.pad(state.read_state(tracks, 1, tracks.shape[1], self.lag_samples), (0, length))
        return tracks[..., :length], *state.next_tensors, tracks[..., length:]


def export_onnx(model: Model, path: Path, seconds: float | None = None) -> float:
    """Write a graph for inputs of `seconds`. Return the SI-SNR in dB of its output against torch's."""
    try:
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise make_missing_extra_error("onnx", "ONNX export") from error
    if not model.capabilities.stream_counts or model.capabilities.needs_video:
        architecture = get_architecture_name(model.network)
        raise UsageError(f"ONNX export needs an audio-only separator or denoiser, got {architecture}")
    network = model.network.require_interface(SeparatorNetwork)
    graph: OfflineGraph | StreamingGraph
    if model.capabilities.is_causal:
        graph = StreamingGraph(network.require_interface(FramedSeparator))
        seconds, block_count = seconds or STREAM_SECONDS, VERIFIED_BLOCK_COUNT
    else:
        graph, seconds, block_count = OfflineGraph(network), seconds or OFFLINE_SECONDS, 1
    length = max(round(seconds * model.sample_rate / network.hop), 1) * network.hop
    blocks = 0.05 * torch.randn(block_count, 1, length, generator=torch.Generator().manual_seed(0))
    state = [torch.zeros(tensor.shape, dtype=tensor.dtype) for tensor in graph.eval()(blocks[0])[1:]]
    metadata = {"sample_rate": str(model.sample_rate), "lag_samples": str(graph.lag_samples)}
    with write_atomically(path) as temp_path, warnings.catch_warnings(action="ignore"):
        _write_graph(graph, blocks[0], state, metadata, temp_path)
        si_snr_db = _compare_with_runtime(graph, blocks, state, temp_path)
        if not si_snr_db >= MIN_SI_SNR_DB:
            raise SepcliError(
                f"the graph was not written: its SI-SNR against torch must be {MIN_SI_SNR_DB} dB or more, "
                f"got {si_snr_db:.0f} dB"
            )
    return si_snr_db


def _write_graph(
    graph: nn.Module, block: Tensor, state: list[Tensor], metadata: dict[str, str], path: Path
) -> None:
    state_names = [f"state_{index}" for index in range(len(state))]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    program = torch.onnx.export(
        graph,
        (block, *state),
        input_names=["audio", *state_names],
        output_names=["tracks", *(f"next_{name}" for name in state_names)],
        dynamo=True,
        verbose=False,
        optimize=False,  # the optimizer removes additions of small epsilons
    )
    assert program is not None
    program.model.metadata_props.update(metadata)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    program.save(path, external_data=False)


def _compare_with_runtime(graph: nn.Module, blocks: Tensor, state: list[Tensor], path: Path) -> float:
    """Run `blocks` through torch and ONNX Runtime, and return the lowest SI-SNR of any track."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    input_names = [graph_input.name for graph_input in session.get_inputs()]
    expected_blocks, actual_blocks, runtime_state = [], [], [tensor.numpy() for tensor in state]
    for block in blocks:
        tracks, *state = graph(block, *state)
        expected_blocks.append(tracks.numpy())
        tracks, *runtime_state = session.run(
            None, dict(zip(input_names, [block.numpy(), *runtime_state], strict=True))
        )
        actual_blocks.append(tracks)
    actual, expected = (np.concatenate(x, -1, dtype=np.float64) for x in (actual_blocks, expected_blocks))
    return float(compute_si_snr(actual, expected).min())
