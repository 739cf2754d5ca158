"""The folder that `optrace run` puts on PYTHONPATH, so that Python finds its `sitecustomize` module."""
