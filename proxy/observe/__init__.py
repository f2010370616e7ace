"""What became of each request: its record, the log and the metrics."""
