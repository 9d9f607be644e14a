"""One self-contained HTML file: the verdict, then charts, then the evidence."""
