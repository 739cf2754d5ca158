"""Recording only the steps, modules and ranks that the user has chosen, and counting the program's steps."""
