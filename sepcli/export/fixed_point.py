"""The denoiser in fixed point, and a reference implementation in integer arithmetic.

A value is an integer times a power of two. Weights and the activations between layers have
`bits` bits; accumulators are wider, and the LSTM's cell state always has 16.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from sepcli.atomic import write_atomically
from sepcli.checkpoints.format import Model
from sepcli.data.layouts import DatasetItem
from sepcli.errors import UsageError
from sepcli.evaluation.evaluate import evaluate_systems
from sepcli.evaluation.systems import make_model_system
from sepcli.inference.separator import Separator
from sepcli.models import get_architecture_name
from sepcli.models.denoiser import Denoiser
from sepcli.models.streaming_state import StreamingState

INTEGER_BITS = {"features": 2, "stream": 4, "hidden": 0, "mixed": 5}
"""Each activation saturates at two to this power."""
CELL_FRACTION_BITS, TABLE_FRACTION_BITS, TABLE_RANGE, GATE_FRACTION_BITS = 9, 7, 8, 15


def quantize_weights(network: Denoiser, bits: int) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """Return the integer tensors, and for each the number of fraction bits e: its scale is 2 ** -e."""
    floats = {name: tensor.double().numpy() for name, tensor in network.state_dict().items()}
    for index in range(len(network.lstms)):
        name = f"lstms.{index}.bias"
        floats[name] = floats.pop(f"{name}_ih_l0") + floats.pop(f"{name}_hh_l0")
    max_value = 2 ** (bits - 1) - 1
    shifts = {
        name: int(np.floor(np.log2(max_value / max(np.abs(x).max(), 1e-3)))) for name, x in floats.items()
    }
    return {name: np.rint(x * 2.0 ** shifts[name]).astype(f"int{bits}") for name, x in floats.items()}, shifts


def export_fixed_point(model: Model, bits: int, path: Path) -> None:
    if not model.capabilities.has_learned_stft_mask:
        raise UsageError(
            f"--format int{bits} needs the denoiser architecture, got {get_architecture_name(model.network)}"
        )
    integers, shifts = quantize_weights(model.network.require_interface(Denoiser), bits)
    header = {
        "bits": bits,
        "scales": {name: 2.0**-shift for name, shift in shifts.items()},
        "activation_scales": {
            name: 2.0 ** (integer_bits + 1 - bits) for name, integer_bits in INTEGER_BITS.items()
        },
        "config": asdict(model.network.config),
        "rate": model.sample_rate,
    }
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(safetensors.numpy.save(integers, {"fixed_point": json.dumps(header)}))


def measure_si_snri(model: Model, path: Path, items: list[DatasetItem]) -> list[float]:
    """Return the mean SI-SNRi of `model` and of its fixed-point export at `path`, in the same pipeline."""
    integer_model = replace(model, network=IntegerDenoiser(model.network.require_interface(Denoiser), path))
    systems = [make_model_system(Separator(candidate, device="cpu")) for candidate in (model, integer_model)]
    return [float(result.get_item_means("si_snri").mean()) for result in evaluate_systems(items, systems)]


class IntegerDenoiser(Denoiser):
    """Uses integer arithmetic from the features to the mask, and floats for the FFTs and the logarithm."""

    def __init__(self, network: Denoiser, path: Path) -> None:
        super().__init__(network.config)
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()["fixed_point"])
            self.integers = {name: file.get_tensor(name).astype(np.int64) for name in header["scales"]}
        self.bits = header["bits"]
        self.fraction_bits = {
            name: -int(np.log2(scale))
            for name, scale in (header["scales"] | header["activation_scales"]).items()
        }
        self.sigmoid, self.tanh = (
            _create_lookup_table(lambda x: 1 / (1 + np.exp(-x))),
            _create_lookup_table(np.tanh),
        )

    def compute_mask(self, powers: Tensor, state: StreamingState) -> Tensor:
        fraction_bits = self.fraction_bits
        features = np.rint(self.compute_features(powers, state).numpy() * 2.0 ** fraction_bits["features"])
        x = self._run_linear("embed", _saturate(features.astype(np.int64), self.bits), "features", "stream")
        for index in range(len(self.lstms)):
            hidden = self._run_lstm(f"lstms.{index}", x, state)
            x = _saturate(x + _rescale(hidden, fraction_bits["hidden"], fraction_bits["stream"]), self.bits)
        x = np.maximum(self._run_linear("mix", x, "stream", "mixed"), 0)
        logits = self._multiply_accumulate("head.weight", x, "mixed", "head.bias")
        return torch.from_numpy(self.sigmoid(logits) * 2.0**-GATE_FRACTION_BITS)

    def _multiply_accumulate(
        self, weight: str, x: np.ndarray, input_name: str, bias: str | None = None
    ) -> np.ndarray:
        """Return a layer's output with `GATE_FRACTION_BITS` fraction bits."""
        product_bits = self.fraction_bits[weight] + self.fraction_bits[input_name]
        total = _rescale(x @ self.integers[weight].T, product_bits, GATE_FRACTION_BITS)
        if bias:
            total += _rescale(self.integers[bias], self.fraction_bits[bias], GATE_FRACTION_BITS)
        return total

    def _run_linear(self, name: str, x: np.ndarray, input_name: str, output_name: str) -> np.ndarray:
        total = self._multiply_accumulate(f"{name}.weight", x, input_name, f"{name}.bias")
        return _saturate(_rescale(total, GATE_FRACTION_BITS, self.fraction_bits[output_name]), self.bits)

    def _run_lstm(self, name: str, x: np.ndarray, state: StreamingState) -> np.ndarray:
        hidden, cell = state.read_state(torch.from_numpy(x), 2, len(x), x.shape[2]).numpy()
        input_terms = self._multiply_accumulate(f"{name}.weight_ih_l0", x, "stream", f"{name}.bias")
        outputs = []
        for input_term in input_terms.swapaxes(0, 1):
            gates = input_term + self._multiply_accumulate(f"{name}.weight_hh_l0", hidden, "hidden")
            input_gate, forget_gate, cell_gate, output_gate = np.split(gates, 4, -1)
            retained = _rescale(self.sigmoid(forget_gate) * cell, GATE_FRACTION_BITS, 0)
            update = self.sigmoid(input_gate) * self.tanh(cell_gate)
            cell = _saturate(retained + _rescale(update, 2 * GATE_FRACTION_BITS, CELL_FRACTION_BITS), 16)
            hidden = self.sigmoid(output_gate) * self.tanh(
                _rescale(cell, CELL_FRACTION_BITS, GATE_FRACTION_BITS)
            )
            hidden = _saturate(
                _rescale(hidden, 2 * GATE_FRACTION_BITS, self.fraction_bits["hidden"]), self.bits
            )
            outputs.append(hidden)
        state.write_state(torch.from_numpy(np.stack([hidden, cell])))
        return np.stack(outputs, axis=1)


def _rescale(x: np.ndarray, fraction_bits: int, new_fraction_bits: int) -> np.ndarray:
    """Move the binary point, rounding to nearest."""
    shift = fraction_bits - new_fraction_bits
    return (x + (1 << shift - 1)) >> shift if shift > 0 else x << -shift


def _saturate(x: np.ndarray, bits: int) -> np.ndarray:
    return np.minimum(np.maximum(x, -(1 << bits - 1)), (1 << bits - 1) - 1)


def _create_lookup_table(function: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """Approximate `function` on [-TABLE_RANGE, TABLE_RANGE) by 2,048 int16 values."""
    zero_index = TABLE_RANGE << TABLE_FRACTION_BITS
    inputs = np.arange(-zero_index, zero_index) / (1 << TABLE_FRACTION_BITS)
    values = _saturate(np.rint(function(inputs) * (1 << GATE_FRACTION_BITS)).astype(np.int64), 16)
    return lambda x: values.take(
        _rescale(x, GATE_FRACTION_BITS, TABLE_FRACTION_BITS) + zero_index, mode="clip"
    )
