"""Run by test_other_cards.py: one part's kernels, within another card's shared memory.

Triton lowers them as for the card in TRITON_OVERRIDE_ARCH. A later GPU can still run that code.
For a card before Ampere, torch is made to report that card, and no kernel may be compiled at all.
"""

import math
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
import triton.compiler.compiler
from tiny_runs import Desk

from reward_server.families.catalog import FAMILIES
from reward_server.families.runner import DecoderRunner
from reward_server.runtime.kernels import launch
from reward_server.settings import Shortcuts
from training.generation.generator import Generation, TokenGenerator
from training.policy.qwen3_tts.sizes import released_config
from training.policy.random_weights import RELEASED_POLICY, random_policy
from training.policy.sampling import Sampling
from training.update import ops as update_ops
from training.update.parity import gradient_errors

GPU = torch.device("cuda")
CARD = os.environ["TRITON_OVERRIDE_ARCH"]
IS_OLD = CARD == "sm75"


def check_decoder(family):
    """The self-test compares a small and a large batch with fp32."""
    decoder = FAMILIES[family].random_decoder(GPU)
    prompt = decoder.random_prompt(130, torch.Generator().manual_seed(0)).to(GPU)
    runner = DecoderRunner(decoder, "fp16", prompt)
    assert runner.backend == "fp16", runner.verdicts
    if family.startswith("cosyvoice"):
        sharing = runner.with_shortcuts(Shortcuts(shared_prompts=True))
        assert sharing.parity([list(range(200))] * 16, [prompt] * 16, every=16).within(1e-2)


def check_policy(is_qwen3):
    RELEASED_POLICY["num_hidden_layers"] = 2  # Every layer has the same kernels.
    policy = random_policy("cosyvoice2", GPU)
    model, writable = policy.model, policy.prompt_format.writable
    if is_qwen3:  # Its heads are wider, and have norms.
        sizes = released_config("qwen3-tts")["talker_config"]["code_predictor_config"]
        sizes = sizes | {"num_hidden_layers": 2, "vocab_size": model.config.vocab_size}
        with GPU:
            model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes))
    generator = TokenGenerator(model, policy.prompt_format, Sampling(top_k=1), GPU)
    dtype = torch.float16 if IS_OLD else torch.bfloat16
    assert (generator.backbone.dtype, generator.backbone.fused) == (dtype, not IS_OLD)
    prompts = [list(range(length)) for length in (5, 70, 600)]
    completions = generator.run([Generation(prompt, 0, 40) for prompt in prompts])
    for prompt, ids in zip(prompts, completions, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + ids[:-1]], device=GPU)).logits[0, -len(ids) :]
        assert (logits[:, writable].amax(1) - logits[range(len(ids)), ids]).max() <= 0.3
    errors = gradient_errors(model, [writable], dtype, prompts, completions)
    assert errors["gradient_error"] <= 1.5 * errors["transformers_gradient_error"], errors


def check_training():
    types, add_and_normalise = set(), update_ops.add_and_normalise
    update_ops.add_and_normalise = lambda *args: types.add(args[-1]) or add_and_normalise(*args)
    with tempfile.TemporaryDirectory() as folder:
        desk = Desk(Path(folder))
        desk.train("device=auto", "grpo.steps=8", "grpo.updates_per_batch=2", "export=false")
        assert 0 < desk.metrics()[-1]["grad_norm"] < math.inf, desk.metrics()
    assert types == {torch.float16}, types


if __name__ == "__main__":
    part, shared_memory = sys.argv[1], int(sys.argv[2])
    triton.compiler.compiler.max_shared_mem = lambda device: shared_memory
    launch._properties = lambda device: SimpleNamespace(
        major=int(CARD[2]), multi_processor_count=108
    )
    if IS_OLD:
        torch.cuda.get_device_capability = lambda device=None: (7, 5)
    compiled_for = set()
    triton.knobs.compilation.listener = lambda metadata, **_: compiled_for.add(metadata["arch"])
    torch.manual_seed(0)
    if part.endswith("policy"):
        check_policy(is_qwen3=part != "policy")
    elif part == "training":
        check_training()
    else:
        check_decoder(part)
    assert compiled_for == (set() if IS_OLD else {CARD}), compiled_for
