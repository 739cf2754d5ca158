"""The families of stress. Each is a module whose `attempts` yields derived calls, the likeliest to fail first."""
