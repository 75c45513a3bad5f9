"""What each topic's traffic is made of, from samples."""
