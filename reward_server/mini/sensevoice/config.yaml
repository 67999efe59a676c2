model: SenseVoiceSmall
model_conf:
  length_normalized_loss: true
  sos: 1
  eos: 2
  ignore_id: -1
encoder: SenseVoiceEncoderSmall
encoder_conf:
  output_size: 128
  attention_heads: 4
  linear_units: 512
  num_blocks: 5
  tp_blocks: 1
  kernel_size: 7
  sanm_shfit: 0
  dropout_rate: 0.05
  attention_dropout_rate: 0.0
  normalize_before: true
tokenizer: SentencepiecesTokenizer
tokenizer_conf:
  bpemodel: null
  unk_symbol: <unk>
  split_with_space: true
frontend: WavFrontend
frontend_conf:
  fs: 16000
  window: hamming
  n_mels: 80
  frame_length: 25
  frame_shift: 10
  lfr_m: 7
  lfr_n: 6
  cmvn_file: null
