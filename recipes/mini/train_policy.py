"""Step 5: a tiny Qwen2 that turns text into speech tokens."""

from __future__ import annotations

import itertools
import random
from collections import Counter

import torch
from data import Book
from fit import arguments, fit, mixed_precision, save_weights
from phonetics import PAUSES, USED_CODES
from tokenizers import pre_tokenizers
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Qwen2Config, Qwen2Model

# Stopped early on purpose, so that it still makes mistakes for GRPO to mend. After 6,000 steps
# it gets 1% of its syllables wrong, and after these about 7%.
STEPS = 700
LENGTH = 128
IGNORED = -100
# Rows of the training-time table. Text follows.
STOP, START, TASK, FIRST_TEXT = range(USED_CODES, USED_CODES + 4)


def backbone_config(vocabulary: int) -> Qwen2Config:
    return Qwen2Config(
        vocab_size=vocabulary,
        hidden_size=128,
        intermediate_size=320,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=4,
        max_position_embeddings=4096,
        tie_word_embeddings=True,
    )


def as_bytes(character: str) -> str:
    """The character's UTF-8 bytes in the alphabet of byte-level BPE."""
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return spelling.pre_tokenize_str(character)[0][0]


def text_vocabulary(book: Book) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Byte-level BPE that joins each character seen twice, so the rest teach it about bytes."""
    counts = Counter(character for text, _ in book.sentences for character in text)
    spellings = sorted(as_bytes(character) for character, count in counts.items() if count > 1)
    merges = [*dict.fromkeys((s[0], s[1]) for s in spellings), *((s[:2], s[2]) for s in spellings)]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
    return {piece: index for index, piece in enumerate(pieces)}, merges


def examples(book: Book, count: int, rng: random.Random) -> tuple[Tensor, Tensor]:
    """Inputs and next tokens, [count, LENGTH]. Some characters are swapped for random ones."""
    vocabulary, _ = text_vocabulary(book)
    readings = Counter(
        pair for text, units in book.sentences for pair in zip(text, units, strict=True)
    )
    usual = {character: unit for (character, unit), _ in reversed(readings.most_common())}
    spare = [pair for pair in usual.items() if pair[1] not in PAUSES]
    text_ids = {}
    for character in usual:
        s = as_bytes(character)
        split = next(p for p in ([s], [s[:2], s[2]], list(s)) if p[0] in vocabulary)
        text_ids[character] = [FIRST_TEXT + vocabulary[piece] for piece in split]

    inputs: list[list[int]] = []
    targets = []
    while len(inputs) < count:
        share = rng.choice((0, 0, 0.15, 0.6))
        pairs = zip(*rng.choice(book.sentences), strict=True)
        text, units = zip(
            *(rng.choice(spare) if rng.random() < share else p for p in pairs), strict=True
        )
        prompt = [START, *(i for character in text for i in text_ids[character]), TASK]
        speech = book.timing.speak(units, rng)
        padding = LENGTH - len(prompt) - len(speech)
        if padding >= 0:
            inputs.append(prompt + speech + [0] * padding)
            targets.append([IGNORED] * (len(prompt) - 1) + speech + [STOP] + [IGNORED] * padding)
    return torch.tensor(inputs), torch.tensor(targets)


def main() -> None:
    args = arguments(__doc__, seconds=3600)
    device, book = args.device, Book.read(args.data)
    inputs, targets = (t.to(device) for t in examples(book, 2500 * args.batch, random.Random(0)))
    backbone = Qwen2Model(backbone_config(FIRST_TEXT + len(text_vocabulary(book)[0])))
    head = nn.Linear(backbone.config.hidden_size, STOP + 1)
    model = nn.ModuleDict({"backbone": backbone, "head": head}).to(device)

    def loss() -> Tensor:
        rows = torch.randint(len(inputs), (2 * args.batch,), device=device)
        with mixed_precision(device):
            # Padding is on the right, so the causal mask is all that is needed.
            hidden = backbone(inputs[rows], {"full_attention": None}, use_cache=False)[0]
            return F.cross_entropy(head(hidden).flatten(0, 1), targets[rows].flatten())

    for _ in itertools.islice(fit(model.parameters(), [loss], args.seconds, rate=2e-3), STEPS):
        pass
    save_weights(model, args.output / "policy.pt")


if __name__ == "__main__":
    main()
