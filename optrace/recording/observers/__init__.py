"""Observers, which are told as each recorded call begins and ends: their protocol, and the ones that optrace has."""
