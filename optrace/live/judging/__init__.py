"""Running a kernel on copies of a live call's inputs, and judging it."""
