"""The report of a run, as a page of HTML and as Markdown."""
