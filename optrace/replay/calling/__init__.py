"""Calling a function on newly built arguments, and finding out what it returned and which memory it wrote."""
