"""A job's output where no probe sees it: from its files, or from the copy that `run` makes."""
