"""Turns data and a size into lines of text. Nothing here uses a widget or does I/O."""
