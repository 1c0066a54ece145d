"""A folder for each family of ops. In it, each op has a file that is named after its function."""
