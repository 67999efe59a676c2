"""CosyVoice's speech tokenizer in PyTorch, for batches of clips, with the ONNX file's weights.

Two convolutions take Whisper's log mel to 25 frames a second, and a transformer follows. Each frame
is then rounded to eight digits of base 3. It runs in fp32, since less would change some digits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from reward_server.audio.features import whisper_log_mel
from reward_server.errors import explain_missing
from reward_server.runtime.batching import padded_batches

TOKENIZER_MEL_BINS = 128
HEAD_WIDTH = 64
MEMORY_FRAMES = 31
DIGITS = 8
RELEASED = {"cosyvoice2": (1280, 6), "cosyvoice3": (1280, 12)}  # the width and the layers
BATCH_SAMPLES = 16000 * 400  # with their padding
_ROTARY_BASE = 10_000
_TANH_GAIN = 0.999


class _Block(nn.Module):
    """Attention with rotary positions, to which a convolution of its values is added."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.memory = nn.Conv1d(
            width, width, MEMORY_FRAMES, padding=MEMORY_FRAMES // 2, groups=width
        )
        self.out = nn.Linear(width, width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 4 * width)
        self.contract = nn.Linear(4 * width, width)

    def forward(self, x: Tensor, is_real: Tensor, angles: Tensor) -> Tensor:
        """`x` is [clips, frames, width], and `is_real` [clips, frames]."""
        normed = self.attention_norm(x)
        query, key = (_rotated(_heads(layer(normed)), angles) for layer in (self.query, self.key))
        value = self.value(normed) * is_real[..., None]
        attended = F.scaled_dot_product_attention(query, key, _heads(value), is_real[:, None, None])
        remembered = value + self.memory(value.transpose(1, 2)).transpose(1, 2)
        x = x + self.out(attended.transpose(1, 2).flatten(2)) + remembered
        return x + self.contract(F.gelu(self.expand(self.feed_forward_norm(x))))


class SpeechTokenizer(nn.Module):
    """A clip gets the same tokens in any batch."""

    fingerprint = "random weights"  # It stands alone only in a benchmark.

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.stem = nn.ModuleList(nn.Conv1d(n, width, 3, 2, 1) for n in (TOKENIZER_MEL_BINS, width))
        self.blocks = nn.ModuleList(_Block(width) for _ in range(layers))
        self.digits = nn.Linear(width, DIGITS)

    @classmethod
    def from_onnx(cls, path: Path) -> SpeechTokenizer:
        """Raise `LookupError` if the file holds some other network.

        An exporter renames the weights, so they are known by their shapes and their order.
        """
        stored = list(_onnx_layers(path))
        memories = [weight for weight, _ in stored if weight.shape[1:] == (1, MEMORY_FRAMES)]
        if not memories or len(memories[0]) % HEAD_WIDTH:
            raise LookupError("it is no transformer with convolutions of its values")
        with torch.device("meta"):
            network = cls(len(memories[0]), len(memories))
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.LayerNorm):
                shapes = [weight.shape for weight, _ in stored]
                if layer.weight.shape not in shapes:
                    raise LookupError(f"it has no weights for {name}")
                weight, bias = stored.pop(shapes.index(layer.weight.shape))
                bias = torch.zeros(len(weight)) if bias is None else bias
                layer.load_state_dict({"weight": weight, "bias": bias}, assign=True)
        return network

    @torch.inference_mode()
    def tokens_of(self, clips: Sequence[Tensor]) -> list[Tensor]:
        """Map 16 kHz clips to their tokens, which are on the CPU."""
        tokens, device = {}, self.digits.weight.device
        for rows in padded_batches(list(map(len, clips)), BATCH_SAMPLES):
            mels = [whisper_log_mel(clips[row].to(device), TOKENIZER_MEL_BINS).T for row in rows]
            frames = torch.tensor(list(map(len, mels)), device=device)
            padded = self(pad_sequence(mels, batch_first=True).mT, frames).cpu()
            for row, mel, own in zip(rows, mels, padded, strict=True):
                tokens[row] = own[: (len(mel) + 3) // 4].clone()
        return [tokens[row] for row in range(len(clips))]

    def forward(self, mel: Tensor, frames: Tensor) -> Tensor:
        """Map [clips, bins, frames], padded with zeros, to tokens [clips, frames / 4]."""
        x, device = mel.mT, mel.device
        layer: Any
        for layer in self.stem:
            # As a product it is in true fp32, where cuDNN would round to TF32.
            windows = F.pad(x, (0, 0, 1, 1)).unfold(1, 3, 2).flatten(2)
            x = F.gelu(F.linear(windows, layer.weight.flatten(1), layer.bias))
            frames = (frames + 1) // 2
            is_real = torch.arange(x.shape[1], device=device) < frames[:, None]
            x = x * is_real[..., None]
        return self._tokens(x, is_real)

    def _tokens(self, x: Tensor, is_real: Tensor) -> Tensor:
        device = x.device
        rates = _ROTARY_BASE ** -(torch.arange(0, HEAD_WIDTH, 2, device=device) / HEAD_WIDTH)
        angles = (torch.arange(x.shape[1], device=device)[:, None] * rates).repeat(1, 2)
        for block in self.blocks:
            x = block(x, is_real, angles)
        digits = (self.digits(x).tanh() * _TANH_GAIN).round().long() + 1
        return (digits * 3 ** torch.arange(DIGITS, device=device)).sum(dim=2)


def _heads(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], -1, HEAD_WIDTH).transpose(1, 2)


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * angles.cos() + torch.cat([-second, first], dim=-1) * angles.sin()


def _onnx_layers(path: Path) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Yield each product's, convolution's and norm's weight and bias, as torch keeps them."""
    with explain_missing("scorer"):
        import onnx

    graph = onnx.load(path).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    readers: dict[str, onnx.NodeProto] = {}
    for node in graph.node:
        if node.op_type in ("Identity", "Cast") and node.input[0] in stored:
            stored[node.output[0]] = stored[node.input[0]]
        elif node.op_type == "Constant" and node.attribute[0].name == "value":
            stored[node.output[0]] = node.attribute[0].t
        readers |= dict.fromkeys(node.input, node)

    def weights_of(node: onnx.NodeProto) -> list[Tensor]:
        tensors = (stored[name] for name in node.input if name in stored)
        return [torch.tensor(onnx.numpy_helper.to_array(each)).float() for each in tensors]

    for node in graph.node:
        if node.op_type not in ("Conv", "LayerNormalization", "Gemm", "MatMul", "Mul"):
            continue
        weight, *biases = weights_of(node) or [torch.zeros(())]
        if not weight.ndim or (node.op_type == "Mul" and weight.ndim > 1):
            continue
        reader = readers.get(node.output[0])
        if not biases and reader and reader.op_type == "Add":
            biases = weights_of(reader)
        is_transposed = any(each.name == "transB" and each.i for each in node.attribute)
        if node.op_type in ("Gemm", "MatMul") and not is_transposed:
            weight = weight.mT.contiguous()
        yield weight, next((bias for bias in biases if bias.shape == weight.shape[:1]), None)
