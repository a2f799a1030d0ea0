"""Settings, and the environments and networks that they describe."""
