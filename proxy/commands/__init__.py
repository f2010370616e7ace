"""The subcommands and the demo."""
