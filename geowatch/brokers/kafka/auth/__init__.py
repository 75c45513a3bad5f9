"""TLS, SASL and the principal that a login maps to."""
