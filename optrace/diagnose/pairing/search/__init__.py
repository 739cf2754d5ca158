"""The ways to find which tensor of run B stands for which of run A: by names, by values and by places."""
