"""The module that the general form adds to a project. It is copied as text, and never imported."""
