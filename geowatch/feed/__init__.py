"""Reads users' files of events (`reader`) and sends them to a topic (`publisher`)."""
