"""Which trials a sweep runs, when it stops them, and what they show."""
