"""How two arrays are compared. A *metric* measures their difference, and a *criterion* decides whether it passes."""
