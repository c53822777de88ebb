"""The tensors that a causal network passes from one block of a stream to the next."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

MAX_SHORT_BLOCK_ELEMENTS = 1 << 14


def is_short_block(x: Tensor) -> bool:
    """Whether this is float32 CPU inference on so few elements that the overhead of each call dominates."""
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and not torch.compiler.is_compiling()
        and x.is_inference()
        and x.numel() <= MAX_SHORT_BLOCK_ELEMENTS
    )


class StreamingState:
    """Layers read their tensors in the order in which they wrote them during the previous block.

    With no previous block every tensor is zero, so a whole clip is a stream of one block.
    """

    def __init__(self, previous_tensors: Sequence[Tensor] = ()) -> None:
        self.has_history = len(previous_tensors) > 0
        self._previous_tensors = iter(previous_tensors)
        self.next_tensors: list[Tensor] = []

    def read_state(self, template: Tensor, *shape: int) -> Tensor:
        """Return the next stored tensor, or zeros of `shape` with the dtype and device of `template`."""
        previous = next(self._previous_tensors, None)
        return template.new_zeros(shape) if previous is None else previous

    def write_state(self, tensor: Tensor) -> None:
        self.next_tensors.append(tensor)

    def read_array(self) -> np.ndarray:
        """Return the next stored tensor as an array. It requires `has_history`."""
        return next(self._previous_tensors).numpy()

    def write_array(self, array: np.ndarray) -> None:
        self.write_state(torch.from_numpy(array))

    def prepend_context(self, x: Tensor, frame_count: int, axis: int = 1) -> Tensor:
        """Prepend the last `frame_count` cached frames to `x` along `axis`."""
        context = self.read_state(x, *x.shape[:axis], frame_count, *x.shape[axis + 1 :])
        extended = torch.cat([context, x], dim=axis)
        self.write_state(extended.narrow(axis, x.shape[axis], frame_count))
        return extended

    def run_lstm(self, lstm: nn.LSTM, x: Tensor) -> Tensor:
        """Run a one-layer LSTM over (batch, time, channels), starting from its stored state."""
        previous = self.read_state(x, 2, 1, x.shape[0], lstm.hidden_size)
        if x.shape[1] == 1 and is_short_block(x):  # oneDNN would repack the weights for this one step
            hidden, cell = torch.lstm_cell(x[:, 0], previous[:, 0].unbind(), *lstm.parameters())
            output, lstm_state = hidden[:, None], (hidden[None], cell[None])
        else:
            output, lstm_state = lstm(x, previous.unbind())
        self.write_state(torch.stack(lstm_state))
        return output


class NoState(StreamingState):
    """For a whole clip. A list that grew with every layer would make `torch.compile` recompile each layer."""

    def write_state(self, tensor: Tensor) -> None:
        pass
