"""Deriving other cases from one: with other sizes, layouts or values."""
