"""How a program imports apex: its uses, its guards, and what is left when it goes."""
