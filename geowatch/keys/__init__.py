"""Record keys: partitioners, spellings and the salted set. Nothing here does I/O."""
