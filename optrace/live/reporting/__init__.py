"""What a watch leaves behind: counts of verdicts, the cases that failed, and the call that crashed."""
