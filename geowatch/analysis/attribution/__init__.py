"""From sampled records to the cells behind each partition."""
