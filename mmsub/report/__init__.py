"""Reports for people: offline HTML pages, and the model card."""
