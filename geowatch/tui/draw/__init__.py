"""Pure functions from data and a size to lines of text."""
