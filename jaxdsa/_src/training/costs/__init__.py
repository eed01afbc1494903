"""What a step costs in memory and in arithmetic."""
