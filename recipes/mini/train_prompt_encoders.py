"""Step 3c: the two small networks that encode a prompt, with the released ONNX signatures."""

from __future__ import annotations

import torch
from data import Speech, speaker_vectors
from fit import arguments, fit, save_weights
from phonetics import USED_CODES
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.audio.features import kaldi_fbank, whisper_log_mel
from reward_server.audio.resample import resample

TOKENS = 48


class Tokenizer(nn.Module):
    """Whisper's log-mel [batch, 128, frames] to a code for every fourth frame."""

    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv1d(128, width, 3, 2, 1), nn.GELU(), nn.Conv1d(width, width, 5, 2, 2)
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.BatchNorm1d(width), nn.GELU(), nn.Conv1d(width, width, 3, 1, d, d))
            for d in (1, 2, 1, 3, 1, 2, 1)
        )
        self.head = nn.Sequential(nn.BatchNorm1d(width), nn.Conv1d(width, USED_CODES, 1))

    def logits(self, mel: Tensor) -> Tensor:
        x = self.down(mel)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)

    def forward(self, mel: Tensor, frames: Tensor) -> Tensor:
        return self.logits(mel[:, :, : frames.long()[0]]).argmax(1)


class SpeakerNetwork(nn.Module):
    """Filter banks [batch, frames, 80], each bin's mean removed, to [batch, 192]."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.frames = nn.Sequential(
            nn.Conv1d(80, width, 3, 2), nn.ReLU(), nn.Conv1d(width, width, 3, 2), nn.ReLU()
        )
        self.out = nn.Linear(width, 192)

    def forward(self, fbank: Tensor) -> Tensor:
        return self.out(self.frames(fbank.transpose(1, 2)).mean(2))


def main() -> None:
    args = arguments(__doc__, seconds=20)
    device = args.device
    speech, speakers = Speech.read(args.data, device), speaker_vectors(device)
    tokenizer, speaker = Tokenizer().to(device), SpeakerNetwork().to(device)

    def loss() -> Tensor:
        index = speech.crops(args.batch, TOKENS)
        audio = resample(speech.audio[index].flatten(1), 24000, 16000)
        gain, hiss = torch.rand(2, args.batch, 1, device=device)
        audio = (audio + 0.01 * hiss**6 * torch.randn_like(audio)) * (0.3 + 1.5 * gain)
        fbank = kaldi_fbank(audio)
        vector = speaker(fbank - fbank.mean(1, keepdim=True))
        target = speakers[speech.voice[index[:, TOKENS // 2]]]
        logits = tokenizer.logits(whisper_log_mel(audio, 128))
        return torch.stack(
            [
                F.cross_entropy(logits, speech.tokens[index]),
                1 - F.cosine_similarity(vector, target).mean(),
            ]
        )

    both = nn.ModuleDict({"tokenizer": tokenizer, "speaker": speaker})
    for _ in fit(both.parameters(), [loss], args.seconds, rate=3e-3):
        pass
    save_weights(both, args.output / "prompt_encoders.pt")


if __name__ == "__main__":
    main()
