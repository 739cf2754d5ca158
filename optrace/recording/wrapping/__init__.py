"""The wrappers that `@optrace.op` puts around plain functions, including coroutines and generators."""
