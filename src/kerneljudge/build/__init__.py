"""Source to loadable module."""
