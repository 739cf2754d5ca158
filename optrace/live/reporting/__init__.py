"""What `optrace watch` reports: the counts of verdicts, the calls that failed, and the call that crashed."""
