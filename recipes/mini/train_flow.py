"""Step 3a: the flow, on stretches of the corpus whose beginning serves as the prompt."""

from __future__ import annotations

import math
from pathlib import Path

import torch
from data import Speech, speaker_vectors
from fit import Loss, arguments, fit, mixed_precision, save_weights
from phonetics import USED_CODES, token_factors
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.codecs.cosyvoice.config import read_config
from reward_server.codecs.cosyvoice.flow import Flow
from reward_server.runtime.packing import Packing

LENGTHS = (64, 112, 192)  # tokens
WRONG_TOKEN_SHARE = 0.01  # a prompt's tokens come from a classifier that errs
TYPICAL_MEL = -5.5


def main() -> None:
    args = arguments(__doc__, seconds=135)
    device = args.device
    speech, speakers = Speech.read(args.data, device), speaker_vectors(device)
    flow = Flow(read_config(Path(__file__).parent).flow).to(device)
    nn.init.constant_(flow.estimator.out.bias, TYPICAL_MEL)
    factors = torch.tensor(token_factors(), device=device)
    table = nn.Parameter(
        0.5 * torch.randn(int(factors.max()) + 1, flow.codebook.embedding_dim).to(device)
    )
    membership = F.one_hot(factors).sum(1).float()

    def loss_at(length: int) -> Loss:
        rows = max(args.batch * 128 // length, 1)
        by_token = Packing.of([length] * rows, flow.gap, device)
        by_frame = by_token.scaled(2)

        def pack(batch: Tensor, gap: int) -> Tensor:
            return F.pad(F.pad(batch, (0, 0, 0, gap)).flatten(0, 1), (0, 0, gap, 0))

        def loss() -> Tensor:
            index = speech.crops(rows, length)
            tokens = speech.tokens[index]
            wrong = torch.rand(tokens.shape, device=device) < WRONG_TOKEN_SHARE
            tokens = torch.where(wrong, torch.randint_like(tokens, USED_CODES), tokens)
            mel = pack(speech.mel[index].flatten(1, 2), 2 * flow.gap)
            prompt_frames = 2 * torch.randint(length // 2, (rows,), device=device)
            in_prompt = (by_frame.position < prompt_frames[by_frame.owner])[:, None]
            speaker = speakers[speech.voice[index[:, length // 2]]]

            # Half of the rows train at the very times that the solver visits.
            anywhere = 1 - torch.cos(torch.rand(rows, device=device) * math.pi / 2)
            visited = flow.times[torch.randint(flow.config.steps, (rows,), device=device)]
            times = torch.where(torch.rand(rows, device=device) < 0.5, anywhere, visited)
            noise = by_frame.clear_gaps(torch.randn_like(mel))
            x = torch.lerp(noise, mel, times[by_frame.owner, None])
            shifts = flow.time(times).transpose(0, 1)[:, :, None].expand(-1, -1, 2 * length, -1)
            with mixed_precision(device):
                embedded = pack(F.embedding(tokens, membership) @ table, flow.gap)
                conditions = flow.conditions(
                    flow.encoder(embedded, by_token, by_token, by_frame),
                    speaker + 0.2 * torch.randn_like(speaker),
                    mel * in_prompt,
                    by_frame,
                )
                time = torch.stack([pack(shift, 2 * flow.gap) for shift in shifts])
                velocity = flow.estimator(torch.cat([x, conditions], 1), time, by_frame)
            weight = by_frame.live[:, None] * torch.where(in_prompt, 0.1, 1.0)
            return ((velocity - (mel - noise)).square() * weight).mean() / weight.mean()

        return loss

    flow.codebook.requires_grad_(False)
    trained = [table, *(p for p in flow.parameters() if p.requires_grad)]
    for _ in fit(trained, [loss_at(length) for length in LENGTHS], args.seconds, rate=2e-3):
        pass
    flow.codebook.weight.zero_()[:USED_CODES] = membership @ table.detach()
    save_weights(flow, args.output / "flow.pt")


if __name__ == "__main__":
    main()
