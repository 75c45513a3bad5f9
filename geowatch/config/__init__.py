"""The settings models and their one loader, for the daemon and the CLI."""
