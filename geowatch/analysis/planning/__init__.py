"""From a topic's sampled traffic to the salts that would even it out."""
