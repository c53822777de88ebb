"""Save checkpoints with the real packages, and each package's own output beside them.

Needs asteroid, torchaudio and speechbrain, and not sepcli:

    python tests/data/make_checkpoints.py tests/data/checkpoints
    python tests/data/make_checkpoints.py /tmp/full --full asteroid    # one, at its published size
"""

import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import soundfile
import torch
from asteroid.models import ConvTasNet, DPRNNTasNet
from torchaudio import models

OUTPUT_DIRECTORY, IS_FULL_SIZE = Path(sys.argv[1]), "--full" in sys.argv
SMALL_CONFIG = {"n_filters": 16, "bn_chan": 8, "hid_chan": 12, "skip_chan": 6, "n_blocks": 2, "n_repeats": 1}
ASTEROID_VARIANTS = {
    "plain": {"kernel_size": 32, "stride": 16, "mask_act": "relu"},
    "odd-stride": {"kernel_size": 21, "stride": 8, "encoder_activation": "relu", "skip_chan": 0},
    "three-softmax": {"n_src": 3, "mask_act": "softmax", "norm_type": "cLN", "conv_kernel_size": 5},
    "causal": {"causal": True, "norm_type": "cgLN", "mask_act": "prelu"},
    "one-batch-norm": {"n_src": 1, "norm_type": "bN", "fb_name": "analytic_free", "mask_act": "tanh"},
    "stft": {"fb_name": "stft", "norm_type": "fgLN", "mask_act": "linear"},
}
HYPERPARAMS = """
sample_rate: 8000
num_spks: 2
width: {width}
Encoder: !new:speechbrain.lobes.models.dual_path.Encoder
    kernel_size: 16
    out_channels: !ref <width>
SBtfintra: !new:speechbrain.lobes.models.dual_path.SBTransformerBlock
    num_layers: {layers}
    d_model: !ref <width>
    nhead: {heads}
    d_ffn: {feed_forward}
    dropout: 0
    use_positional_encoding: true
    norm_before: True
SBtfinter: !new:speechbrain.lobes.models.dual_path.SBTransformerBlock
    num_layers: {layers}
    d_model: !ref <width>
    nhead: {heads}
    d_ffn: {feed_forward}
    dropout: 0
    use_positional_encoding: true
    norm_before: True
MaskNet: !new:speechbrain.lobes.models.dual_path.Dual_Path_Model
    num_spks: !ref <num_spks>
    in_channels: !ref <width>
    out_channels: !ref <width>
    num_layers: 2
    K: {segment}
    intra_model: !ref <SBtfintra>
    inter_model: !ref <SBtfinter>
    norm: ln
    linear_layer_after_inter_intra: false
    skip_around_intra: true
Decoder: !new:speechbrain.lobes.models.dual_path.Decoder
    in_channels: !ref <width>
    out_channels: 1
    kernel_size: 16
    stride: 8
    bias: false
modules:
    encoder: !ref <Encoder>
    decoder: !ref <Decoder>
    masknet: !ref <MaskNet>
pretrainer: !new:speechbrain.utils.parameter_transfer.Pretrainer
    loadables:
        encoder: !ref <Encoder>
        masknet: !ref <MaskNet>
        decoder: !ref <Decoder>
"""


def perturb_parameters(network):
    """Norms and biases start as ones and zeros, which would hide a wrong mapping of their names."""
    for name, tensor in network.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point() and "window" not in name:
            tensor += 0.1 * torch.randn_like(tensor)
    return network.eval()


def save_output(name, output):
    np.save(OUTPUT_DIRECTORY / f"{name}.npy", output.numpy())


def save_asteroid(mixture):
    for name, arguments in list(ASTEROID_VARIANTS.items())[: 1 if IS_FULL_SIZE else None]:
        network = perturb_parameters(
            ConvTasNet(
                **{"n_src": 2, **({} if IS_FULL_SIZE else SMALL_CONFIG), **arguments},
                sample_rate=16000 if IS_FULL_SIZE else 8000,
            )
        )
        checkpoint = network.serialize()
        if name == "plain":  # as on the hub: the recipe has the true rate, and scores are NumPy's
            checkpoint["infos"] |= {
                "training_config": {"data": {"sample_rate": 16000}},
                "score": np.float64(1),
            }
        torch.save(checkpoint, OUTPUT_DIRECTORY / f"asteroid-{name}.pth")
        save_output(f"asteroid-{name}", network(mixture)[0])
    unsupported_network = DPRNNTasNet(2, n_filters=4, bn_chan=2, hid_size=2, n_repeats=1)
    torch.save(unsupported_network.serialize(), OUTPUT_DIRECTORY / "dprnn.pth")


def save_torchaudio(mixture):
    small_network = models.ConvTasNet(2, 16, 16, 3, 8, 12, 2, 3, "relu")
    network = perturb_parameters(models.conv_tasnet_base() if IS_FULL_SIZE else small_network)
    torch.save(network.state_dict(), OUTPUT_DIRECTORY / "torchaudio.pt")
    save_output("torchaudio", network(mixture[None])[0])


def save_speechbrain(mixture):
    from hyperpyyaml import load_hyperpyyaml
    from speechbrain.inference.separation import SepformerSeparation

    sizes = (256, 8, 8, 1024, 250) if IS_FULL_SIZE else (8, 1, 2, 12, 20)
    text = HYPERPARAMS.format(
        **dict(zip(("width", "layers", "heads", "feed_forward", "segment"), sizes, strict=True))
    )
    directory = OUTPUT_DIRECTORY / "sepformer"
    directory.mkdir(exist_ok=True)
    (directory / "hyperparams.yaml").write_text(text)
    for name, module in load_hyperpyyaml(text)["modules"].items():
        torch.save(perturb_parameters(module).state_dict(), directory / f"{name}.ckpt")
    save_output("sepformer", SepformerSeparation.from_hparams(str(directory)).separate_batch(mixture)[0].T)


OUTPUT_DIRECTORY.mkdir(exist_ok=True)
torch.manual_seed(0)
samples = soundfile.read(Path(__file__).parents[2] / "docs/example/mix.wav", dtype="float32")[0]
samples = samples[8000 : 24003 if IS_FULL_SIZE else 10003]
np.save(OUTPUT_DIRECTORY / "input.npy", samples)
SAVERS = {"asteroid": save_asteroid, "torchaudio": save_torchaudio, "speechbrain": save_speechbrain}
packages = [name for name in SAVERS if name in sys.argv[2:]] or list(SAVERS)
with torch.no_grad():
    for name in packages:
        SAVERS[name](torch.from_numpy(samples)[None])
(OUTPUT_DIRECTORY / "versions.txt").write_text(
    "".join(f"{name} {version(name)}\n" for name in (*packages, "torch"))
)
