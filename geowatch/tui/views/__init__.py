"""The five views, one for each tab."""
