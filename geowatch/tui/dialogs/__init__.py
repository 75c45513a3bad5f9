"""Dialogs. Each fixes its target when it opens, and fetches what it shows by itself."""
