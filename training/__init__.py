"""The `speech-grpo` command: training a policy on the reward server's scores."""
