"""What a policy reads and writes if its tokens are frames of several codes.

Such a model is a transformer that draws each frame's first code. Its `predictor`, a smaller one,
draws the later codes in turn. Each position of its input adds a text token, through its module
`text`, to the embeddings of up to a frame of codes.

A prompt and a completion are still lists with an integer for each position, as every trainer and
scheduler takes them. They carry the rest along.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from safetensors.numpy import load, save
from torch import Tensor
from torch.nn import functional as F

NO_CODE = -1


def writes_frames(model: Any) -> bool:
    return hasattr(model.config, "predictor")


def trains_predictor(model: Any) -> bool:
    return writes_frames(model) and any(each.requires_grad for each in model.predictor.parameters())


class Frame(int):
    """A frame's first code, which also holds all of its `codes`."""

    codes: tuple[int, ...]

    @classmethod
    def of(cls, codes: Sequence[int]) -> Frame:
        frame = cls(codes[0])
        frame.codes = tuple(codes)
        return frame


class FramePrompt(list[int]):
    """The text token at each position of a prompt, and what is added to those."""

    def __init__(
        self,
        text: Iterable[int],
        codes: np.ndarray,
        vectors: dict[int, Tensor],
        later_text: Sequence[int] | np.ndarray,
    ) -> None:
        super().__init__(text)
        self.codes = codes  # [positions, codebooks], with `NO_CODE` wherever there is none
        self.vectors = vectors  # by position, such as a speaker's
        self.later_text = np.array(later_text)

    def text_with(self, frames: np.ndarray) -> np.ndarray:
        """Return the text token that is fed along with each frame. The last one repeats."""
        return self.later_text.take(frames, mode="clip")


def row_as_bytes(prompt: FramePrompt, completion: Sequence[int]) -> bytes:
    """Store a prompt, and a completion that ends with a stop."""
    *frames, stop = cast(list[Frame], completion)
    numbers: dict[str, Any] = {
        "text": prompt,
        "codes": prompt.codes,
        "later_text": prompt.later_text,
    }
    numbers |= {"frames": [frame.codes for frame in frames], "stop": [stop]}
    arrays = {name: np.array(values, np.int32) for name, values in numbers.items()}
    return save(arrays | {str(at): vector.numpy() for at, vector in prompt.vectors.items()})


def row_from_bytes(content: bytes) -> tuple[FramePrompt, list[int]]:
    arrays = load(content)
    vectors = {int(at): torch.tensor(each) for at, each in arrays.items() if at.isdigit()}
    prompt = FramePrompt(arrays["text"].tolist(), arrays["codes"], vectors, arrays["later_text"])
    return prompt, [*map(Frame.of, arrays["frames"].tolist()), *arrays["stop"].tolist()]


class FrameInputs(NamedTuple):
    """The positions of several sequences, end to end on a device."""

    text: Tensor  # [positions]
    codes: Tensor  # [positions, codebooks]
    vector_numbers: Tensor  # [positions]
    vectors: Tensor  # [1 + their count, width], the first of which is zeros

    @classmethod
    def of(
        cls,
        prompts: Sequence[FramePrompt],
        completions: Sequence[tuple[FramePrompt, Sequence[int]]],
        device: torch.device,
    ) -> FrameInputs:
        """Lay out the prompts, and then the completions, each of which comes with its own."""
        text: list[Any] = list(prompts)
        codes = [prompt.codes for prompt in prompts]
        no_later_codes = [NO_CODE] * (codes[0].shape[1] - 1)
        for prompt, ids in completions:
            text.append(prompt.text_with(np.arange(len(ids))))
            rows = [id_.codes if isinstance(id_, Frame) else (id_, *no_later_codes) for id_ in ids]
            codes.append(np.array(rows))

        numbers, vectors, start = np.zeros(sum(map(len, text)), np.int64), [], 0
        for prompt in prompts:
            for position, vector in prompt.vectors.items():
                vectors.append(vector.cpu())
                numbers[start + position] = len(vectors)
            start += len(prompt)
        table = F.pad(torch.stack(vectors), (0, 0, 1, 0)) if vectors else torch.zeros(1, 1)
        arrays: Any = (
            *(np.concatenate(each, dtype=np.int64) for each in (text, codes)),
            numbers,
            table,
        )
        return cls(*(torch.as_tensor(each, device=device) for each in arrays))

    def at(self, positions: Tensor) -> FrameInputs:
        text, codes, numbers = (each[positions] for each in self[:3])
        return FrameInputs(text, codes, numbers, self.vectors)

    def embedded(self, text: Any, first_table: Tensor, later_table: Tensor) -> Tensor:
        """Return [positions, width] in fp32, given a model's `text` and its two embeddings."""
        tokens, places = self.text.unique(return_inverse=True)
        summed = code_sums(self.codes, first_table, later_table)
        return F.embedding(places, text(tokens)) + summed + self.vectors[self.vector_numbers]


def later_rows(codes: Tensor, table_rows: int) -> Tensor:
    """Map frames' later codes to the rows of a table that has one codebook after another."""
    later = codes.shape[1] - 1
    return codes[:, 1:] + torch.arange(0, table_rows, table_rows // later, device=codes.device)


def code_sums(codes: Tensor, first_table: Tensor, later_table: Tensor) -> Tensor:
    """Add up the embeddings of each row's codes."""
    is_code, codes = codes != NO_CODE, codes.clamp(min=0)
    first = F.embedding(codes[:, 0], first_table) * is_code[:, :1]
    later = F.embedding(later_rows(codes, len(later_table)), later_table)
    return first + later.sum(1) * is_code[:, 1:2]


def predictor_inputs(model: Any, states: Tensor, codes: Tensor) -> Tensor:
    """Return [frames, codebooks, width]: each frame's state, and all of its codes but the last."""
    predictor = model.predictor
    first = model.get_decoder().embed_tokens(codes[:, :1])
    later = predictor.embed_tokens(later_rows(codes, predictor.embed_tokens.num_embeddings)[:, :-1])
    return torch.cat([states[:, None].float(), first, later], dim=1)
