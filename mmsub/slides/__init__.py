"""From slide files to cached patch features and graphs."""
