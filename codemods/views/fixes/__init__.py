"""The two rewrites of a faulty write, and the choice between them."""
