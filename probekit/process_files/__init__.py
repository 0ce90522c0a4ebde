"""Processes as plain data: files, task sections and command-line specs."""
