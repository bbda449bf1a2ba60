"""Subcommands of `mmsub`. Each module has `register(app)`, and imports its work late."""
