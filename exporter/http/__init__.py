"""The HTTP server: access rules, limits and the route table."""
