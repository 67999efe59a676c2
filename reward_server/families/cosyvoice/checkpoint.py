"""Loading `flow.pt` and `hift.pt` strictly, under a visible table of names."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from reward_server.families.cosyvoice.config import UnetFlowConfig
from reward_server.families.cosyvoice.flow import Flow
from reward_server.families.cosyvoice.hift import Hift
from reward_server.families.renaming import (
    ReleasedKeys,
    Renames,
    apply_renames,
    load_renamed,
    renamed_state,
)
from reward_server.files.checkpoints import read_checkpoint

ROTARY_RATES = "decoder.estimator.rotary_embed.inv_freq"  # stored, but fixed by the head's width

_UNET_ENCODER: Renames = (
    (r"^codebook\.", "input_embedding."),
    (r"^to_mel\.", "encoder_proj."),
    (r"^speaker\.", "spk_embed_affine_layer."),
    (r"^encoder\.norm\.", "encoder.after_norm."),
    (r"_embed\.linear\.", "_embed.out.0."),
    (r"_embed\.norm\.", "_embed.out.1."),
    (r"\.token_embed\.", ".embed."),
    (r"\.frame_embed\.", ".up_embed."),
    (r"\.look\.ahead\.", ".pre_lookahead_layer.conv1."),
    (r"\.look\.back\.", ".pre_lookahead_layer.conv2."),
    (r"\.smooth\.", ".up_layer.conv."),
    (r"\.token_blocks\.", ".encoders."),
    (r"\.frame_blocks\.", ".up_encoders."),
    (r"\.attention_norm\.", ".norm_mha."),
    (r"\.qkv\.", ".self_attn.linear_{}."),
    (r"\.position\.", ".self_attn.linear_pos."),
    (r"\.content_bias", ".self_attn.pos_bias_u"),
    (r"\.position_bias", ".self_attn.pos_bias_v"),
    (r"\.project\.", ".self_attn.linear_out."),
    (r"\.feed_forward_norm\.", ".norm_ff."),
    (r"\.expand\.", ".feed_forward.w_1."),
    (r"\.contract\.", ".feed_forward.w_2."),
)
_UNET_ESTIMATOR: Renames = (
    (r"^time\.first\.", "estimator.time_mlp.linear_1."),
    (r"^time\.second\.", "estimator.time_mlp.linear_2."),
    (r"^estimator\.", "decoder.estimator."),
    (r"\.first\.", ".down_blocks.0."),
    (r"\.after_first\.", ".down_blocks.0.2."),
    (r"\.middle\.", ".mid_blocks."),
    (r"\.last\.", ".up_blocks.0."),
    (r"\.after_last\.", ".up_blocks.0.2."),
    (r"\.final_conv\.", ".final_block.block.0."),
    (r"\.final_norm\.", ".final_block.block.2."),
    (r"\.out\.", ".final_proj."),
    (r"\.time\.", ".0.mlp.1."),
    (r"\.conv(\d)\.", r".0.block\1.block.0."),
    (r"\.norm(\d)\.", r".0.block\1.block.2."),
    (r"\.skip\.", ".0.res_conv."),
    (r"\.blocks\.", ".1."),
    (r"\.attention_norm\.", ".norm1."),
    (r"\.qkv\.", ".attn1.to_{}."),
    (r"\.project\.", ".attn1.to_out.0."),
    (r"\.feed_forward_norm\.", ".norm3."),
    (r"\.expand\.", ".ff.net.0.proj."),
    (r"\.contract\.", ".ff.net.2."),
)
_DIT_FLOW: Renames = (
    (r"^codebook\.", "input_embedding."),
    (r"^speaker\.", "spk_embed_affine_layer."),
    (r"^encoder\.look\.ahead\.", "pre_lookahead_layer.conv1."),
    (r"^encoder\.look\.back\.", "pre_lookahead_layer.conv2."),
    (r"^time\.first\.", "estimator.time_embed.time_mlp.0."),
    (r"^time\.second\.", "estimator.time_embed.time_mlp.2."),
    (r"^time\.blocks\.(\d+)\.", r"estimator.blocks.\1.attn_norm.linear."),
    (r"^time\.final\.", "estimator.norm_out.linear."),
    (r"^estimator\.", "decoder.estimator."),
    (r"\.embed\.", ".input_embed.proj."),
    (r"\.position(\d)\.", r".input_embed.conv_pos_embed.conv\1.0."),
    (r"\.blocks\.", ".transformer_blocks."),
    (r"\.qkv\.", ".attn.to_{}."),
    (r"\.project\.", ".attn.to_out.0."),
    (r"\.expand\.", ".ff.ff.0.0."),
    (r"\.contract\.", ".ff.ff.2."),
    (r"\.out\.", ".proj_out."),
)
_HIFT: Renames = (
    (r"^filter\.", ""),
    (r"stacks\.(\d+)\.(\d+)\.conv(\d)\.", r"resblocks.\1.convs\3.\2."),
    (r"stacks\.(\d+)\.(\d+)\.alpha(\d)", r"resblocks.\1.activations\3.\2.alpha"),
    (r"^excitation\.mix\.", "m_source.l_linear."),
    (r"^pitch\.out\.", "f0_predictor.classifier."),
    *((rf"^pitch\.convs\.{i}\.", f"f0_predictor.condnet.{2 * i}.") for i in range(5)),
)


def _released_keys(model: Flow | Hift) -> ReleasedKeys:
    return {name: apply_renames(name, _renames_for(model, name)) for name in model.state_dict()}


def _renames_for(model: Flow | Hift, name: str) -> Renames:
    if isinstance(model, Hift):
        return _HIFT
    if not isinstance(model.config, UnetFlowConfig):
        return _DIT_FLOW
    if name.startswith(("estimator.", "time.")):
        return _time_renames(model.config) + _UNET_ESTIMATOR
    return _UNET_ENCODER


def _time_renames(config: UnetFlowConfig) -> Renames:
    """We keep every stage's time layer in one module. The release keeps each in its stage."""
    middle = [f"middle.{index}" for index in range(config.middle_stages)]
    return tuple(
        (rf"^time\.stages\.{index}\.", f"estimator.{stage}.time.")
        for index, stage in enumerate(["first", *middle, "last"])
    )


def released_state(model: Flow | Hift) -> dict[str, Tensor]:
    """Return the model's tensors under their released names, with weight norm folded."""
    return renamed_state(model, _released_keys(model))


def load_state(model: Flow | Hift, state: Mapping[str, Tensor], source: str | Path) -> None:
    """Load tensors that have their released names. `source` names them in errors."""
    kept = {
        key.removeprefix("generator."): tensor
        for key, tensor in state.items()
        if key != ROTARY_RATES
    }
    load_renamed(model, _released_keys(model), kept, source)


def load_checkpoint(model: Flow | Hift, path: Path) -> None:
    load_state(model, read_checkpoint(path, mapped=True), path)
