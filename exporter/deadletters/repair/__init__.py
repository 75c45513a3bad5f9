"""Changes the events of dead letters so that they are valid, and proposes such changes."""
