"""From a text and a transcript to a reward. Touches no tensors."""
