"""The refiner of a causal separator, with the formulas of `refiner.py` and no look-ahead.

Its analysis window is the rising half of a Hann window and ends with the newest block. Only that block is
corrected, and the power floor follows a moving average of the mixture's power.

Shapes: B batch, S speakers, F frames, W samples per frame.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.models.configs import CAUSAL_REFINER_HOP as HOP
from sepcli.models.refiner import BAND_COUNT, LAYER_COUNT, WINDOW, Refiner, RefinerBase
from sepcli.models.spectra import compute_recent_level, overlap_add
from sepcli.models.streaming_state import StreamingState

LEVEL_FRAMES = 100
MIN_POWER = 1e-12
"""Added to the mixture's power. Without it, gradients overflow when a stream starts with digital silence."""
BOTTLENECK_CHANNELS, LSTM_SIZE = 8, 128


class CausalRefiner(RefinerBase):
    """After half of the layers, a full-band LSTM adds long-term context about each speaker.

    `thin` projects each band into the LSTM's input; `spread` and `thicken` project its output back.
    """

    analysis_window: Tensor
    crossfade_window: Tensor
    synthesis_window: Tensor

    def __init__(self, width: int, low_layer_count: int, overlap: int) -> None:
        super().__init__(width, low_layer_count, is_causal=True)
        self.thin = nn.Linear(width, BOTTLENECK_CHANNELS, bias=False)
        self.lstm = nn.LSTM(BAND_COUNT * BOTTLENECK_CHANNELS, LSTM_SIZE, batch_first=True)
        self.spread = nn.Linear(LSTM_SIZE, BAND_COUNT * BOTTLENECK_CHANNELS)
        self.thicken = nn.Linear(BOTTLENECK_CHANNELS, width, bias=False)
        nn.init.zeros_(self.thicken.weight)
        fade_in, fade_out = torch.hann_window(2 * overlap).chunk(2)
        plateau, analysis = torch.ones(HOP - overlap), torch.hann_window(2 * WINDOW)[:WINDOW]
        # The end of each input frame is already faded out, but the ringing of narrow-band gains is not.
        synthesis = torch.cat([fade_in, plateau, fade_out.sqrt()]) / analysis[-HOP - overlap :]
        self.register_buffer("analysis_window", analysis, persistent=False)
        self.register_buffer("crossfade_window", torch.cat([fade_in, plateau, fade_out]), persistent=False)
        self.register_buffer("synthesis_window", synthesis, persistent=False)

    def load_refiner_weights(self, source_refiner: Refiner) -> None:
        """Add each kernel's look-ahead tap to its current-frame tap. The LSTM keeps its weights."""
        tensors = source_refiner.state_dict()
        for name, taps in tensors.items():
            if name.endswith("nearby.weight"):
                tensors[name] = torch.stack([taps[..., 0], taps[..., 1] + taps[..., 2]], -1)
        self.load_state_dict(self.state_dict() | tensors)

    def refine_clip(self, estimates: Tensor, mixture: Tensor) -> Tensor:
        """The identity: `forward` has corrected each frame before overlap-add."""
        return estimates

    def forward(self, estimates: Tensor, mixture: Tensor, state: StreamingState) -> Tensor:
        """Correct `estimates` (B, F, S, W), frames at a hop of `HOP`, given `mixture` (B, F, W)."""
        frame_count, frame_size, context_frames = mixture.shape[1], mixture.shape[2], WINDOW // HOP - 1
        signals = torch.cat([(mixture * self.crossfade_window).unsqueeze(2), estimates], 2)
        signals = state.prepend_context(signals.transpose(1, 2).flatten(0, 1), context_frames)
        history = torch.stack([signals[:, i : i + frame_count] for i in range(context_frames + 1)], 2)
        frames = overlap_add(history.flatten(0, 1), HOP)
        frames = F.pad(frames, (WINDOW - frames.shape[1], 0)).view(len(mixture), -1, frame_count, WINDOW)
        power = compute_recent_level(mixture.square(), LEVEL_FRAMES, state)[..., 0] + MIN_POWER
        corrections = self.compute_corrections(frames * self.analysis_window, power, state)[..., -frame_size:]
        return estimates + (corrections * self.synthesis_window).transpose(1, 2)

    def run_layers(self, x: Tensor, state: StreamingState) -> Tensor:
        for index, layer in enumerate(self.layers):
            if index == LAYER_COUNT // 2:
                context = self.spread(state.run_lstm(self.lstm, self.thin(x).transpose(1, 2).flatten(2)))
                x = x + self.thicken(context.unflatten(2, (BAND_COUNT, BOTTLENECK_CHANNELS)).transpose(1, 2))
            x = layer(x, state)
        return x
