"""What it costs to get to the first answer, in time and in memory."""
