"""Row ids, request files and the loaders of retained rows."""
