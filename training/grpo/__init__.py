"""GRPO on TRL: the recipe, the rewards, and the run folder."""
