"""Causal masks on a short-time Fourier transform: the denoiser and its classical baselines.

Shapes: B batch, F frames, K frequency bins.
"""

from typing import cast

import torch
from torch import Tensor, nn

from sepcli.models.configs import ClassicalConfig, DenoiserConfig, StftConfig
from sepcli.models.framed import FramedSeparator
from sepcli.models.spectra import compute_power, compute_recent_level, create_mel_filterbank
from sepcli.models.streaming_state import StreamingState


class StftMasker(FramedSeparator):
    window: Tensor

    def __init__(self, config: StftConfig) -> None:
        super().__init__(config)
        window = (torch.hann_window(config.window) * 2 * config.stride / config.window).sqrt()
        self.register_buffer("window", window, persistent=False)

    def compute_mask(self, powers: Tensor, state: StreamingState) -> Tensor:
        """(B, F, K) powers to gains of the same shape."""
        raise NotImplementedError

    def compute_stft(self, samples: Tensor) -> Tensor:
        return torch.fft.rfft(self.split_frames(samples) * self.window)

    def process_frames(self, samples: Tensor, state: StreamingState) -> Tensor:
        spectra = self.compute_stft(samples)
        masked = torch.view_as_real(spectra) * self.compute_mask(
            compute_power(spectra), state
        ).float().unsqueeze(-1)
        return (torch.fft.irfft(torch.view_as_complex(masked), self.config.window) * self.window).unsqueeze(2)


class Denoiser(StftMasker):
    """Residual LSTMs predict a mask from log-mel bands, normalized by a moving average of their level."""

    config: DenoiserConfig
    mel_filterbank: Tensor

    def __init__(self, config: DenoiserConfig) -> None:
        super().__init__(config)
        bin_count, hidden = config.window // 2 + 1, config.hidden
        self.register_buffer(
            "mel_filterbank", create_mel_filterbank(config.bands, bin_count), persistent=False
        )
        self.embed = nn.Linear(config.bands, hidden)
        self.lstms = nn.ModuleList(nn.LSTM(hidden, hidden, batch_first=True) for _ in range(config.layers))
        self.mix = nn.Linear(hidden, hidden)
        self.head = nn.Linear(hidden, bin_count)

    def compute_features(self, powers: Tensor, state: StreamingState) -> Tensor:
        with torch.autocast(powers.device.type, enabled=False):
            mel = powers @ self.mel_filterbank
            return (mel / compute_recent_level(mel, self.config.level_frames, state) + 1e-5).log() / 3 + 1.2

    def compute_mask(self, powers: Tensor, state: StreamingState) -> Tensor:
        x = self.embed(self.compute_features(powers, state))
        for lstm in self.lstms:
            x = x + state.run_lstm(cast(nn.LSTM, lstm), x)
        return self.head(self.mix(x).relu()).float().sigmoid()


class ClassicalDenoiser(StftMasker):
    """A Wiener filter or spectral subtraction, with noise tracking by speech presence probability."""

    config: ClassicalConfig
    SPEECH_SNR = 10**1.5
    """The a priori SNR assumed where speech is present: 15 dB."""
    INITIAL_NOISE_FRAMES = 10
    """The noise estimate starts as the mean of this many frames."""

    def compute_mask(self, powers: Tensor, state: StreamingState) -> Tensor:
        previous = state.read_state(powers, 4, powers.shape[0], powers.shape[2])
        frame_count, noise, mean_presence, speech = previous.unbind()
        gains = []
        for frame in (powers + 1e-20).unbind(1):
            frame_count = (frame_count + 1).clamp(max=self.INITIAL_NOISE_FRAMES + 1)
            exponent = frame / (noise + 1e-20) * (self.SPEECH_SNR / (1 + self.SPEECH_SNR))
            presence = 1 / (1 + (1 + self.SPEECH_SNR) * torch.exp(-exponent))
            mean_presence = mean_presence.lerp(presence, 0.07)
            # The cap keeps the noise estimate updating after a lasting rise in level.
            presence = torch.where(mean_presence > 0.99, presence.clamp(max=0.99), presence)
            is_initialized = frame_count > self.INITIAL_NOISE_FRAMES
            noise = noise.lerp(frame, torch.where(is_initialized, 0.13 * (1 - presence), 1 / frame_count))
            if self.config.rule == "wiener":  # with the decision-directed a priori SNR
                prior_snr = 0.96 * speech / noise + 0.04 * (frame / noise - 1).relu()
                gain = (prior_snr / (1 + prior_snr)).clamp(min=0.1)
            else:  # with an over-subtraction factor of 2 and a spectral floor
                gain = (1 - 2 * noise / frame).clamp(min=0.01).sqrt()
            speech = gain.square() * frame
            gains.append(gain)
        state.write_state(torch.stack([frame_count, noise, mean_presence, speech]))
        return torch.stack(gains, dim=1)
