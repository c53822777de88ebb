"""Voice activity detection with the weights that the `silero-vad` package ships (MIT licence).

Each convolution spans one frame, so it runs as one matrix product over all frames of a block.
B batch, T frames.
"""

from importlib.metadata import distribution

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.models.streaming_state import StreamingState

WEIGHTS_FILE = "silero_vad/data/silero_vad_16k.safetensors"
FRAME_LENGTH, CONTEXT_LENGTH = 512, 64
"""In samples at 16 kHz. Each frame is prefixed with the end of the previous one."""
FFT_SIZE, HOP = 256, 128
SPECTRA_PER_FRAME = 4
STRIDES = (1, 2, 2, 1)
LSTM_SIZE = 128


class SpeechDetectorNetwork(nn.Module):
    window: Tensor

    def __init__(self) -> None:
        super().__init__()
        tensors = safetensors.torch.load_file(str(distribution("silero-vad").locate_file(WEIGHTS_FILE)))
        # These weights are a windowed Fourier basis, whose first row is the window.
        self.register_buffer("window", tensors["stft_conv.weight"][0, 0])
        self.layers = nn.ModuleList()
        position_count = SPECTRA_PER_FRAME
        for index, stride in enumerate(STRIDES, 1):
            weight, bias = tensors[f"conv{index}.weight"], tensors[f"conv{index}.bias"]
            self.layers.append(_convert_to_linear(weight, bias, stride, position_count))
            position_count = -(-position_count // stride)
        self.lstm = nn.LSTM(LSTM_SIZE, LSTM_SIZE, batch_first=True)
        self.head = nn.Linear(LSTM_SIZE, 1)
        self.lstm.load_state_dict(
            {key: tensors[f"lstm_cell.{key.removesuffix('_l0')}"] for key in self.lstm.state_dict()}
        )
        self.head.load_state_dict(
            {"weight": tensors["final_conv.weight"][..., 0], "bias": tensors["final_conv.bias"]}
        )
        self.requires_grad_(False)

    def forward(self, frames: Tensor, state: StreamingState) -> Tensor:
        """(B, T, FRAME_LENGTH) to the (B, T) probabilities of speech."""
        context = state.prepend_context(frames[..., -CONTEXT_LENGTH:], 1)[:, :-1]
        padded = F.pad(torch.cat([context, frames], 2), (0, CONTEXT_LENGTH), "reflect").flatten(0, 1)
        spectra = torch.fft.rfft(padded.unfold(1, FFT_SIZE, HOP) * self.window)
        x = torch.from_numpy(np.abs(spectra.numpy())).view(*frames.shape[:2], -1)  # torch's abs is slower
        for layer in self.layers:
            x = layer(x).relu_()
        return self.head(state.run_lstm(self.lstm, x).relu()).sigmoid()[..., 0]


def _convert_to_linear(weight: Tensor, bias: Tensor, stride: int, position_count: int) -> nn.Linear:
    """The matrix of a padded 3-tap convolution over flattened (`position_count`, channels) inputs."""
    positions = torch.arange(position_count)
    tap_indices = positions - positions[::stride, None] + 1
    blocks = weight[..., tap_indices.clamp(0, 2)] * ((tap_indices >= 0) & (tap_indices <= 2))
    matrix = blocks.permute(2, 0, 3, 1).flatten(2).flatten(0, 1)
    layer = nn.Linear(matrix.shape[1], matrix.shape[0])
    layer.load_state_dict({"weight": matrix, "bias": bias.repeat(len(tap_indices))})
    return layer
