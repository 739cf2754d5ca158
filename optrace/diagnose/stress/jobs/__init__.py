"""The jobs that ask the reference or judge a call, and the runners that give those jobs a process."""
