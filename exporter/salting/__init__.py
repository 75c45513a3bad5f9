"""Plans, stores and checks changes to the salted sets."""
