# Mini: CosyVoice2's architecture at a small size. `n_timesteps` and `num_up_blocks` are
# fixed in CosyVoice's own code, so CosyVoice cannot load this folder.
sample_rate: 24000
spk_embed_dim: 192

llm: !new:cosyvoice.llm.llm.Qwen2LM
    speech_token_size: 6561

flow: !new:cosyvoice.flow.flow.CausalMaskedDiffWithXvec
    vocab_size: 6561
    spk_embed_dim: !ref <spk_embed_dim>
    token_mel_ratio: 2
    pre_lookahead_len: 3
    n_timesteps: 4
    encoder: !new:cosyvoice.transformer.upsample_encoder.UpsampleConformerEncoder
        output_size: 128
        attention_heads: 2
        linear_units: 384
        num_blocks: 2
        num_up_blocks: 1
    decoder: !new:cosyvoice.flow.flow_matching.CausalConditionalCFM
        cfm_params: !new:omegaconf.DictConfig
            content:
                t_scheduler: cosine
                inference_cfg_rate: 0.0
        estimator: !new:cosyvoice.flow.decoder.CausalConditionalDecoder
            channels: [128]
            attention_head_dim: 64
            num_heads: 2
            n_blocks: 1
            num_mid_blocks: 1
            act_fn: gelu

hift: !new:cosyvoice.hifigan.generator.HiFTGenerator
    base_channels: 128
    nb_harmonics: 8
    nsf_alpha: 0.1
    nsf_sigma: 0.003
    nsf_voiced_threshold: 10
    upsample_rates: [8, 5, 3]
    upsample_kernel_sizes: [16, 11, 7]
    istft_params:
        n_fft: 16
        hop_len: 4
    resblock_kernel_sizes: [7]
    resblock_dilation_sizes: [[1, 3, 5]]
    source_resblock_kernel_sizes: [7, 7, 7]
    source_resblock_dilation_sizes: [[1], [1], [1]]
    lrelu_slope: 0.1
    audio_limit: 0.99
    f0_predictor: !new:cosyvoice.hifigan.f0_predictor.ConvRNNF0Predictor
        cond_channels: 96

feat_extractor: !name:matcha.utils.audio.mel_spectrogram
    n_fft: 1920
    hop_size: 480
    fmax: 8000
