"""What runs beside the user's kernel, usually in a worker process: asking the reference, and judging derived calls."""
