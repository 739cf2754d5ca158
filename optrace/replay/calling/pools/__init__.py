"""Calls on pools: tensors, such as paged KV caches, of which a case has only the rows that the call touches."""
