"""The state API: its models, and a client."""
