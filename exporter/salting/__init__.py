"""The salted sets and changes to them."""
