"""The `reward-server` command. Heavy imports wait until a subcommand runs."""
