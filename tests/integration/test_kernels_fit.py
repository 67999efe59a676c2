"""Every kernel is compiled for every card that we name, and must fit it. Nothing is run.

The released models, at their own widths, are called on a CPU with Triton's driver replaced. So the
kernels are those that a user's card would be given, by the same choice of tilings.

A kernel has up to sixty variants, for the layers' widths and options. It is compiled to machine
code once for each type and set of launch options. Its other variants are compiled as far as the
allocation of their shared memory, which is several times quicker.
"""

import ast
import re
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import transformers
from paths import ROOT

from reward_server.asr.sensevoice.network import SenseVoiceSmall
from reward_server.asr.sensevoice.sanm import SanmEncoder
from reward_server.asr.whisper.encoder import WhisperEncoder
from reward_server.diagnostics.benchmark import random_networks
from reward_server.diagnostics.benchmark.random_whisper import random_whisper
from reward_server.families.catalog import FAMILIES
from reward_server.families.cosyvoice.config import RELEASED
from reward_server.families.cosyvoice.decoder import CosyVoiceDecoder
from reward_server.families.cosyvoice.segments import CHUNKED, WHOLE
from reward_server.families.cosyvoice.unet import UnetBlock
from reward_server.runtime.packing import Packing
from reward_server.settings import Shortcuts
from training.generation.backbone import PolicyBackbone
from training.generation.draws import _draw
from training.policy.random_weights import RELEASED_POLICY
from training.policy.sampling import Sampling
from training.update.forward import PackedForward

triton = pytest.importorskip("triton")
nvidia = pytest.importorskip("triton.backends.nvidia.compiler")

CPU = torch.device("cpu")
# The bytes of shared memory that one program may have, from CUDA's programming guide.
CARDS = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
ONLY_ON_HOPPER = {("reward_server.runtime.kernels.attention", "_whole_attention")}
NOT_LAUNCHED = dict.fromkeys(CARDS, ONLY_ON_HOPPER) | {
    80: ONLY_ON_HOPPER | {("reward_server.runtime.kernels.fp8", "_fp8_product")},
    90: set(),
}
# Later blocks have the same kernels as these.
FEWER_BLOCKS = {
    "cosyvoice2": {"token_blocks": 1, "frame_blocks": 1, "blocks_per_stage": 2, "middle_stages": 1},
    "cosyvoice3": {"depth": 1},
}


class Card:
    """Triton's driver for a card that is not there. It keeps each kernel that is launched."""

    def __init__(self, capability):
        self.capability = capability
        self.launched = set()  # each kernel's module and name
        self.in_machine_code = set()  # of those, each `kind` that `stop_repeats_early` has named
        self.utils = self

    def get_current_device(self):
        return self  # Triton keeps what it has compiled by device, so each test starts afresh.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": CARDS[self.capability]}

    def load_binary(self, name, binary, shared_memory, device):
        return name, name, 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        # An earlier card would run it, but read one value at a time.
        assert self.capability >= 90 or "tensordesc" not in str(source.signature)

        def launch(*arguments):
            self.launched.add((source.fn.__module__, source.fn.__name__))
            self.in_machine_code.add(metadata.kind)

        return launch


def stop_repeats_early(card, monkeypatch):
    """Compile a further variant of what the card has launched only until its memory is known."""
    backend = nvidia.CUDABackend
    make_llir, make_ptx, make_cubin = backend.make_llir, backend.make_ptx, backend.make_cubin

    def lower(self, module, metadata, options, capability):
        name, source = module.get_entry_func_name(), str(module)
        file = re.search(r'loc\("(.*?)"', source)[1]
        metadata["kind"] = repr(
            (file, name, "bf16" in source, options.num_warps, options.num_stages)
        )
        if metadata["kind"] not in card.in_machine_code:
            return make_llir(self, module, metadata, options, capability)
        manager = nvidia.ir.pass_manager(module.context)
        nvidia.passes.ttgpuir.add_combine_tensor_select_and_if(manager)
        nvidia.passes.ttgpuir.add_allocate_warp_groups(manager)
        nvidia.passes.convert.add_scf_to_cf(manager)
        version = nvidia.get_ptx_version_from_options(options, capability)
        nvidia.nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, version)
        nvidia.nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
        manager.run(module, "allocate")
        metadata["name"], metadata["shared"] = name, module.get_int_attr("ttg.shared")
        metadata["tmem_size"] = module.get_int_attr("ttg.tensor_memory_size")
        return ""

    monkeypatch.setattr(backend, "make_llir", lower)
    monkeypatch.setattr(backend, "make_ptx", lambda *a: make_ptx(*a) if a[1] else "")
    monkeypatch.setattr(backend, "make_cubin", lambda *a: make_cubin(*a) if a[1] else b"")


@pytest.fixture
def card(capability, monkeypatch, tmp_path):
    card = Card(capability)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    stop_repeats_early(card, monkeypatch)
    for module in ("reward_server.runtime.ops", "training.generation.ops"):
        monkeypatch.setattr(f"{module}.runs_kernels", lambda device: True)
    kernels = "reward_server.runtime.kernels"
    monkeypatch.setattr(f"{kernels}.launch._too_large", set())
    properties = SimpleNamespace(major=capability // 10, multi_processor_count=132)
    monkeypatch.setattr(f"{kernels}.launch._properties", lambda device: properties)
    monkeypatch.setattr("reward_server.families.cosyvoice.flow.GraphedFunction", as_a_graph)
    return card


@pytest.fixture(scope="module")
def decoders():
    decoders = {name: FAMILIES[name].random_decoder(CPU) for name in ("spark", "qwen3-tts")}
    assert set(FAMILIES) == {*decoders, *FEWER_BLOCKS}
    for family, fewer in FEWER_BLOCKS.items():
        config = RELEASED[family]
        decoders[family] = CosyVoiceDecoder(
            replace(config, flow=replace(config.flow, steps=1, **fewer))
        )
    return decoders


def run_large_batch(decoder, view):
    """Run the flow as it runs a batch that is too large for a CUDA graph."""
    prompt = decoder.random_prompt(30, torch.Generator().manual_seed(0))
    decoder.flow.fast_estimator = None
    decoder.frames([[1, 2], [3]], [prompt] * 2, [view] * 2)


def decode(decoder):
    prompt = decoder.random_prompt(2, torch.Generator().manual_seed(0))
    decoder([prompt.tokens.tolist()], [prompt], [0])
    if isinstance(decoder, CosyVoiceDecoder):  # That took a CUDA graph's tilings.
        run_large_batch(decoder, WHOLE)
        run_large_batch(decoder, CHUNKED)  # These share their prompt.


def as_a_graph(estimator, frame, time):
    return lambda x, time, packing: estimator(x, time, replace(packing, graphed=True))


@torch.inference_mode()
def recognise():
    config = random_networks._ENCODER_CONFIG | {"num_blocks": 2, "tp_blocks": 1}
    model = SenseVoiceSmall(
        encoder="SenseVoiceEncoderSmall", encoder_conf=config, input_size=560, vocab_size=8
    )
    encoder = SanmEncoder(model.encoder, torch.bfloat16)
    packing = Packing.of([5], encoder.gap, CPU)
    encoder(torch.zeros(packing.size, 560), packing)


@torch.inference_mode()
def encode_for_whisper():
    model = random_whisper(1280, 1, 1, vocab_size=16, max_source_positions=2)
    WhisperEncoder(model.model.encoder.half())([torch.zeros(640)])


def generate_and_update(monkeypatch):
    config = RELEASED_POLICY | {"vocab_size": 8, "num_hidden_layers": 1}
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**config))
    ids = torch.arange(3)
    monkeypatch.setattr("training.generation.architecture.half_type", lambda device: torch.bfloat16)
    backbone = PolicyBackbone(model, range(8), CPU, half=True, cache_tokens=8)
    for rows in (16, 32, 64, 128, 256, 257):  # Each has plans of its own.
        zeros = torch.zeros(rows, dtype=torch.long)
        with torch.no_grad():
            backbone(zeros, zeros, zeros, [rows], zeros)
    monkeypatch.setattr("training.generation.draws.runs_kernels", lambda device: True)
    _draw(torch.ones(1, 6564), torch.zeros(1, dtype=torch.float64), Sampling(top_p=0.8, top_k=25))
    # This one is torch's own.
    monkeypatch.setattr(
        "training.update.kernels.causal_attention", lambda q, k, v, *_: q.flatten(1)
    )
    forward = PackedForward(model, [range(8)], 1.0, torch.bfloat16)
    forward(model, ids[None], torch.ones(1, 3), 2).log_probs.sum().backward()


def kernels_in_the_source():
    """Name each function under `triton.jit` that no other such function calls or passes on."""
    jitted = {}
    for path in [*ROOT.glob("reward_server/**/*.py"), *ROOT.glob("training/**/*.py")]:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            marks = [ast.unparse(mark) for mark in getattr(node, "decorator_list", ())]
            if any(re.match(r"(triton\.)?jit\b", mark) for mark in marks):
                jitted[module, node.name] = node
    called = {
        ast.unparse(used).split(".")[-1]
        for node in jitted.values()
        for call in ast.walk(node)
        if isinstance(call, ast.Call)
        for used in (call.func, *call.args)
    }
    return {(module, name) for module, name in jitted if name not in called}


@pytest.mark.parametrize("capability", CARDS, ids="sm{}".format)
def test_every_kernel_compiles_and_fits(capability, card, decoders, monkeypatch):
    """Triton itself raises at a launch that needs more memory than the card has."""
    for name, dtype in product(decoders, (torch.float16, torch.bfloat16)):
        # Qwen3-TTS has Spark-TTS's tilings, so the card with the least memory will do.
        if name != "qwen3-tts" or (capability, dtype) == (89, torch.float16):
            decode(decoders[name].accelerated(dtype))
    if capability >= 89:
        in_fp8 = decoders["cosyvoice3"].with_shortcuts(Shortcuts(fp8=True))
        run_large_batch(in_fp8.accelerated(torch.float16), WHOLE)
    recognise()
    encode_for_whisper()
    generate_and_update(monkeypatch)
    never_launched = kernels_in_the_source() - card.launched
    assert never_launched == NOT_LAUNCHED[capability]


@pytest.mark.parametrize("capability", [120])
def test_a_tiling_that_does_not_fit_is_noticed_however_far_it_is_compiled(card, monkeypatch):
    from reward_server.runtime.kernels import transformer

    block = UnetBlock(RELEASED["cosyvoice2"].flow).half()
    layers = block.project, block.feed_forward_norm, block.expand, block.contract
    x, attended = torch.zeros(4, 256).half(), torch.zeros(4, 512).half()
    _, too_large, smallest = transformer.FEED_FORWARD_TILINGS

    def launch(tiling, epsilon):  # Another epsilon makes another variant.
        monkeypatch.setattr(transformer, "FEED_FORWARD_TILINGS", [tiling])
        block.feed_forward_norm.eps = epsilon
        transformer.project_and_feed_forward(x, attended, torch.ones(4).bool(), *layers, None)

    with pytest.raises(triton.OutOfResources, match="shared memory") as in_full:
        launch(too_large, 1e-5)
    launch(smallest | {"num_stages": too_large["num_stages"], "ROWS": 16}, 1e-5)
    with pytest.raises(triton.OutOfResources, match="shared memory") as stopped_early:
        launch(too_large, 1e-6)
    assert len(card.in_machine_code) == 1
    assert stopped_early.value.required == in_full.value.required
