"""The private parts of torch that sepcli calls. A release of torch may remove any of them without notice."""

import re
from functools import reduce
from pathlib import Path

import pytest
import torch
import torch._dynamo
from torch import nn

import sepcli
from sepcli.inference.device import has_int8
from sepcli.models.int8 import Int8ReluConv2d
from tests.support import compute_snr_db


def find_private_names():
    for path in Path(sepcli.__file__).parent.rglob("*.py"):
        source = path.read_text()
        yield from re.findall(r"\btorch(?:\.\w+)*\.(?:_[a-z]|lstm_cell)[\w.]*", source)
        for alias, namespace in re.findall(r"^(\w+) = (torch\.ops\.\w+)$", source, re.MULTILINE):
            yield from (f"{namespace}.{name}" for name in re.findall(rf"\b{alias}\.(\w+)", source))


PRIVATE_NAMES = sorted(set(find_private_names()))


def test_search_finds_functions_and_operators():
    assert {"torch.cpu._is_avx512_bf16_supported", "torch.ops.onednn.qconv_pointwise"} <= set(PRIVATE_NAMES)


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_private_name_exists(name):
    if name.startswith("torch.ops") and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    assert reduce(getattr, name.split(".")[1:], torch) is not None


@pytest.mark.skipif(not has_int8(torch.device("cpu")), reason="needs AVX2")
@pytest.mark.parametrize("is_saturating", [False, True])
def test_int8_convolution_matches_float32(is_saturating):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(48, 48, 3, padding=1).requires_grad_(False), torch.randn(2, 12, 20, 48)
    if is_saturating:  # every product has the largest value
        layer.weight.fill_(1)
        x.fill_(1)
    expected = layer(x.relu().permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    assert compute_snr_db(Int8ReluConv2d(layer)(x).flatten().numpy(), expected.flatten().numpy()) > 35
