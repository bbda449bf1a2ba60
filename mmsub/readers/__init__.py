"""The one path by which a site's files are read: bytes, rows, a table, then patients."""
