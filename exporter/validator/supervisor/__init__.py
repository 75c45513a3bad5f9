"""The validator's part in the daemon: it starts the workers and gives them their areas."""
