"""The ordered handover: a cell takes a new route only after its events on the old route are read."""
