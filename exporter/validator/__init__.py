"""The validator: worker processes that forward valid events and write the rest as dead letters."""
