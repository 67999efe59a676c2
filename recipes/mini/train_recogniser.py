"""Step 4: a small SenseVoice, with CTC, on the corpus and on the decoder's own output.

Much of that output is nonsense or damaged sentences, so that it reports what was said and
does not guess. For the same reason it writes one fixed character for each toned syllable.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from data import Book, Speech, speaker_vectors
from fit import arguments, fit, mixed_precision
from phonetics import PAUSES, SILENCE
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from reward_server.asr.sensevoice import TAG_FRAMES, SenseVoiceSmall, ctc_logits
from reward_server.audio.features import kaldi_fbank, kaldi_frame_count, stack_frames
from reward_server.audio.resample import resample
from reward_server.codecs.cosyvoice.config import read_config
from reward_server.codecs.cosyvoice.decoder import CosyVoiceDecoder
from reward_server.codecs.prompt import Prompt

ENCODER: dict[str, Any] = {
    "output_size": 128,
    "attention_heads": 4,
    "linear_units": 512,
    "num_blocks": 5,
    "tp_blocks": 1,
    "kernel_size": 7,
    "sanm_shfit": 0,
    "dropout_rate": 0.05,
    "attention_dropout_rate": 0.0,
    "normalize_before": True,
}
CONTROL_PIECES = ("<unk>", "<s>", "</s>")  # the first is CTC's blank
TAGS = ("<|zh|>", "<|NEUTRAL|>", "<|Speech|>", "<|woitn|>")
MAX_TOKENS, MAX_SYLLABLES = 120, 28
UTTERANCES_A_SECOND = 700  # of training time
Utterance = tuple[Tensor, list[str]]  # 24 kHz audio and its syllables


def pieces(book: Book) -> list[str]:
    return [*CONTROL_PIECES, *TAGS, *dict.fromkeys(book.characters.values())]


def script(book: Book, syllables: list[str], rng: random.Random) -> list[str]:
    """A sentence: whole, damaged, cut short, or made of random syllables."""
    units, kind = rng.choice(book.sentences)[1], rng.random()
    share = 0.0 if kind < 0.15 else 0.3 if kind < 0.55 else 1.0
    spoken: list[str] = []
    for unit in units:
        if rng.random() >= share:
            spoken.append(unit)
            continue
        common, rare = rng.choice(rng.choice(book.sentences)[1]), rng.choice(syllables)
        retoned = unit[:-1] + rng.choice("1234")
        retoned = retoned if retoned in book.characters else rare
        spoken += rng.choice(
            [[common], [common], [rare], [rare], [retoned], [retoned], [], [common] * 2]
        )
    return spoken[: rng.randint(0, len(spoken))] if rng.random() < 0.1 else spoken


def decoded(
    decoder: CosyVoiceDecoder, speech: Speech, book: Book, count: int, rng: random.Random
) -> list[Utterance]:
    speakers, syllables = speaker_vectors(decoder.device), list(book.characters)
    pauses = [start + 1 for unit, start, _ in speech.spans[:-40] if unit in PAUSES]
    voices = speech.voice.tolist()
    rows: list[list[int]] = []
    scripts, prompts = [], []
    while len(rows) < count:
        units = script(book, syllables, rng)
        tokens = book.timing.speak(units, rng)
        tokens = [t for t in tokens for _ in range(rng.choices((1, 2, 0), (0.97, 0.02, 0.01))[0])]
        tokens += [SILENCE] * rng.choice((0, 0, 0, 0, 1, 4, 20))
        at = rng.randrange(len(pauses) - 1)
        start, end = pauses[at], pauses[at + 1]
        if 2 <= len(tokens) <= MAX_TOKENS and len(units) <= MAX_SYLLABLES and end - start > 10:
            mel = speech.mel[start:end].flatten(0, 1)
            prompts.append(Prompt(speech.tokens[start:end], mel, speakers[voices[end]]))
            scripts.append(units)
            rows.append(tokens)
    audio = decoder(rows, prompts, [rng.getrandbits(32) for _ in rows])
    return list(zip(audio, scripts, strict=True))


def recorded(speech: Speech, book: Book, count: int, rng: random.Random) -> Iterator[Utterance]:
    while count:
        at = rng.randrange(len(speech.spans) - MAX_SYLLABLES)
        spans = speech.spans[at : at + rng.randint(3, 18)]
        start, end = spans[0][1], spans[-1][1] + spans[-1][2]
        units = [unit for unit, _, _ in spans]
        if 2 <= end - start <= MAX_TOKENS and all(
            u in PAUSES or u in book.characters for u in units
        ):
            count -= 1
            yield speech.audio[start:end].flatten(), units


def main() -> None:
    args = arguments(__doc__, seconds=90)
    device, rng = args.device, random.Random(0)
    speech, book = Speech.read(args.data, device), Book.read(args.data)
    decoder = CosyVoiceDecoder(read_config(Path(__file__).parent))
    decoder.flow.load_state_dict(torch.load(args.output / "flow.pt", weights_only=True))
    decoder.hift.load_state_dict(torch.load(args.output / "hift.pt", weights_only=True))
    decoder = decoder.to(device)
    if device.type == "cuda":
        decoder = decoder.accelerated(torch.float16)

    ids = {piece: index for index, piece in enumerate(pieces(book))}
    fbanks, frame_counts, targets = [], [], []
    chunk = 8 * args.batch
    for _ in range(max(int(args.seconds * UTTERANCES_A_SECOND * args.batch / 64) // chunk, 1)):
        utterances = decoded(decoder, speech, book, chunk - args.batch, rng)
        utterances += recorded(speech, book, args.batch, rng)
        audio = pad_sequence([clip for clip, _ in utterances], batch_first=True)
        audio = resample(F.pad(audio, (0, MAX_TOKENS * 960 - audio.shape[1])), 24000, 16000)
        gain, hiss = torch.rand(2, chunk, 1, device=device)
        audio = (audio + 0.003 * hiss**8 * torch.randn_like(audio)) * (0.6 + gain)
        fbanks.append(kaldi_fbank(audio * 32768, window="hamming").half())
        frame_counts += [kaldi_frame_count(len(clip) * 2 // 3) for clip, _ in utterances]
        targets += [
            [ids[book.characters[unit]] for unit in units if unit not in PAUSES]
            for _, units in utterances
        ]
    fbank, counts = torch.cat(fbanks), torch.tensor(frame_counts)
    lengths = torch.tensor([len(target) for target in targets])
    labels = torch.tensor([t + [0] * (MAX_SYLLABLES - len(t)) for t in targets], device=device)
    sample = torch.cat(
        [row[:n] for row, n in zip(fbank[:2000], frame_counts, strict=False)]
    ).float()
    # The encoder multiplies its input by sqrt(width), which would drown its position encoding.
    shift, scale = -sample.mean(0).repeat(7), 0.25 / sample.std(0).repeat(7)
    tags = torch.tensor([ids[tag] for tag in TAGS], device=device)

    model = SenseVoiceSmall(
        encoder="SenseVoiceEncoderSmall", encoder_conf=ENCODER, input_size=560, vocab_size=len(ids)
    ).to(device)

    def loss() -> Tensor:
        rows = torch.randint(len(fbank), (chunk // 2,))
        own, chosen = counts[rows], rows.to(device)
        features = stack_frames(fbank[chosen].float(), own.to(device), 7, 6)
        stacked = (own + 5) // 6
        with mixed_precision(device):
            logits = ctc_logits(model, (features + shift) * scale, stacked.to(device)).float()
        log_probs = logits[:, TAG_FRAMES:].log_softmax(2).transpose(0, 1)
        return torch.stack(
            [
                F.ctc_loss(log_probs, labels[chosen], stacked, lengths[rows], zero_infinity=True),
                F.cross_entropy(logits[:, :TAG_FRAMES].mT, tags.expand(len(rows), -1)),
            ]
        )

    torch.backends.cudnn.benchmark = False
    for _ in fit(model.parameters(), [loss], args.seconds, rate=3e-3, graphed=False):
        pass
    state = {"model": model.cpu().state_dict(), "shift": shift.cpu(), "scale": scale.cpu()}
    torch.save(state, args.output / "recogniser.pt")


if __name__ == "__main__":
    main()
