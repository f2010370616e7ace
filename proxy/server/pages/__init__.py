"""The proxy's own pages. They have no build step, and load nothing from elsewhere."""
