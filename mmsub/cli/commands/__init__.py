"""The library's subcommands. Each module has `register(app)`, and imports its work late."""
