"""The case folder: case files, value files and call logs."""
