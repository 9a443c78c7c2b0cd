"""The students, the teacher and BitFit."""
