"""The dialogs. Each keeps the target that it was opened for, and fetches its own data."""
