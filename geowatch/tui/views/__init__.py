"""The views, one for each tab."""
