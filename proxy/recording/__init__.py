"""Keeps generations as files, and runs them through the rules again (docs/recordings.md)."""
