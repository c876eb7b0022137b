"""The endpoint and `predict`: a champion's way to its users, and their feedback's way back."""
