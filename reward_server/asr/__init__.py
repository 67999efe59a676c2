"""Speech recognisers: SenseVoice through funasr, and Whisper through transformers."""
