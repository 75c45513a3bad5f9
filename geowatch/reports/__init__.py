"""An incident's report, as HTML or Markdown."""
