"""Has models sit exams: which rows, which models, and the results that can be reused."""
