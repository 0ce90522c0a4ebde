"""Models from files and folders, whoever wrote them."""
