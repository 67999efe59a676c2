"""Speech recognisers: SenseVoice and Paraformer from funasr, and Whisper from transformers."""
