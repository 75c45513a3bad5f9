"""Find the place that floods a partition, fix it, and see that it worked."""

__version__ = "0.1.0"
