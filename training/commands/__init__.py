"""The `speech-grpo` command. Heavy imports wait until a subcommand runs."""
