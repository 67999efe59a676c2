"""CosyVoice2: a flow-matching model from tokens to mel, and the HiFT vocoder."""
