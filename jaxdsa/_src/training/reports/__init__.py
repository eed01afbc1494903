"""What a run tells its user: notes, progress, metrics and samples."""
