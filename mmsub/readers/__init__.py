"""The one path by which a site's files are read. `tables.read_table` opens any user's table."""
