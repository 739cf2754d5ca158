"""Running cases on an implementation, and judging what comes back."""
