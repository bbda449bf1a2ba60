"""The one way out of a site, and its records of what left."""
